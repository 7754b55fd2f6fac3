"""What a file holds beside its weights, as JSON values of bounded size."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nnconvert._errors import UnreadableError
from nnconvert._model.dtype import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, STRUCT_CODES
from nnconvert._model.module import Module, join
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.tensor import Tensor
from nnconvert._model.traverse import members, step_name
from nnconvert._wording import plural, shape_text

if TYPE_CHECKING:
    from nnconvert._model.checkpoint import Checkpoint

# Past these a value is abbreviated, where `_limits` would refuse the file.
_MOST_DEPTH = 8
_MOST_MEMBERS = 1_000  # of one dict or list
_MOST_VALUES = 20_000  # in all, since shared references multiply
_MOST_CHARACTERS = 10_000  # of one text
_NODES = ("_content", "_val")  # where OmegaConf's containers and leaves keep their values
_SHOWN_AS_NUMBERS = (FLOAT64, FLOAT32, FLOAT16, INT64, INT32)


def describe_metadata(checkpoint: "Checkpoint") -> dict[str, Any]:
    """The header's facts, then what was saved beside the weights."""
    summary = _Summary()
    described = {key: summary.of(value) for key, value in checkpoint.contents.metadata.items()}
    for key, value in [*_beside_the_weights(checkpoint), *checkpoint.contents.training_state.items()]:
        if len(described) < _MOST_MEMBERS and not _is_model(value):
            described[key] = summary.of(value)
    return described


def _beside_the_weights(checkpoint: "Checkpoint") -> Iterator[tuple[str, object]]:
    """What branches off on the way from the top of the file to the weights, and what lies among them."""
    path, goal = "", checkpoint.key or ""
    if not (goal or checkpoint.others) and {*map(type, members(checkpoint.contents.root).values())} == {Tensor}:
        return  # nothing lies beside them, and naming each would be wasted
    entries = _entries(path, checkpoint.contents.root)
    while path != goal:
        onward = next((key for key in entries if key != path and f"{goal}.".startswith(f"{key}.")), None)
        yield from ((key, value) for key, value in entries.items() if key != onward)
        if onward is None:
            return
        path, entries = onward, _entries(onward, entries[onward])
    yield from ((key, value) for key, value in entries.items() if key in checkpoint.others or not _holds_weights(value))


def _entries(path: str, value: object) -> dict[str, object]:
    return {join(path, step_name(key, n)): member for n, (key, member) in enumerate(members(value).items())}


def _holds_weights(value: object) -> bool:
    return isinstance(value, Tensor) or any(isinstance(member, Tensor) for member in members(value).values())


def _is_model(value: object) -> bool:
    """Another set of weights, which is listed by its key instead."""
    held = members(value).values()
    return isinstance(value, Module) or 2 * sum(isinstance(member, Tensor) for member in held) > len(held)


class _Summary:
    def __init__(self) -> None:
        self._values_left = _MOST_VALUES
        self._ancestors: list[int] = []

    def of(self, value: object) -> Any:
        self._values_left -= 1
        match value:
            case None | bool() | float():
                return value
            case int():
                return value if value.bit_length() <= 128 else f"<integer of {value.bit_length()} bits>"
            case str():
                return value if len(value) <= _MOST_CHARACTERS else f"{value[:_MOST_CHARACTERS]}..."
            case bytes() | bytearray():
                return f"<{plural(len(value), 'byte')}>"
            case GlobalName() | complex():
                return str(value)
            case Tensor():
                return _tensor(value)
            case Module():
                return f"<{value.class_name}>"
            case Record() if value.class_name.startswith("omegaconf.") and not value.fields.keys().isdisjoint(_NODES):
                held = next(value.fields[name] for name in _NODES if name in value.fields)
                return self._container(held) if isinstance(held, dict | list | Record) else self.of(held)
            case Record() if value.class_name.startswith("pathlib."):
                return "/".join(part for part in value.args if isinstance(part, str)).replace("//", "/")
        return self._container(value)

    def _container(self, value: object) -> Any:
        held = members(value)
        if isinstance(value, set | frozenset):
            held = dict(enumerate(sorted(step_name(member, 0) for member in value)))
        if "param_groups" in held:
            held = {"param_groups": [_settings(group) for group in members(held["param_groups"]).values()]}
        is_too_much = len(held) > min(_MOST_MEMBERS, self._values_left) or len(self._ancestors) == _MOST_DEPTH
        if id(value) in self._ancestors or is_too_much:
            return f"<{plural(len(held), 'item')}>"
        self._ancestors.append(id(value))
        described = {step_name(key, n): self.of(member) for n, (key, member) in enumerate(held.items())}
        self._ancestors.pop()
        if isinstance(value, Record) and not (value.items or value.fields):
            arguments = ", ".join(map(str, described.values()))[:_MOST_CHARACTERS]
            return list(described.values()) if value.elements else f"{value.class_name}({arguments})"
        return described if isinstance(value, dict | Record) else list(described.values())


def _settings(group: object) -> dict[object, object]:
    return {key: value for key, value in members(group).items() if key not in ("params", "param_names")}


def _tensor(tensor: Tensor) -> object:
    """A score or a step is often saved as a tensor of one value."""
    if tensor.numel == 1 and tensor.storage and tensor.storage.nbytes <= 8 and tensor.dtype in _SHOWN_AS_NUMBERS:
        with suppress(UnreadableError):
            return struct.unpack("<" + STRUCT_CODES[tensor.dtype.name], tensor.read())[0]
    return f"<{tensor.dtype} {shape_text(tensor.shape)}>"
