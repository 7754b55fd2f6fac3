"""What a checkpoint holds beside its weights, as JSON values of bounded size."""

import struct
from contextlib import suppress
from typing import Any

from nnconvert._errors import UnreadableError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import Module, join
from nnconvert._model.record import Record, Reference
from nnconvert._model.tensor import Tensor
from nnconvert._model.walk import members, step_name
from nnconvert._wording import plural, shape_text

_MOST_DEPTH = 8
_MOST_MEMBERS = 1_000
_MOST_VALUES = 20_000
_MOST_CHARACTERS = 10_000
_SCALAR_LAYOUTS = {"float64": "<d", "float32": "<f", "float16": "<e", "int64": "<q", "int32": "<i"}


def describe_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Header facts, then all that stands beside the weights on the way from the top of the file to them."""
    summary = _Summary()
    described = {key: summary.of(value) for key, value in checkpoint.contents.metadata.items()}
    path, holder = "", checkpoint.contents.root
    while holder is not None:
        entries = {join(path, step_name(key, n)): value for n, (key, value) in enumerate(members(holder).items())}
        is_weights = path == (checkpoint.key or "")
        next_key = next((key for key in entries if f"{checkpoint.key}.".startswith(f"{key}.") and key != path), None)
        for key, value in entries.items():
            is_taken = is_weights and key not in checkpoint.others and _holds_weights(value)
            if key != next_key and not is_taken and not _is_model(value) and len(described) < _MOST_MEMBERS:
                described[key] = summary.of(value)
        path, holder = (next_key, entries[next_key]) if next_key and not is_weights else (path, None)
    return described


def _holds_weights(value: object) -> bool:
    return isinstance(value, Tensor) or any(isinstance(member, Tensor) for member in members(value).values())


def _is_model(value: object) -> bool:
    """Another set of weights, which is listed by its key instead."""
    held = members(value).values()
    return isinstance(value, Module) or 2 * sum(isinstance(member, Tensor) for member in held) > len(held)


class _Summary:
    def __init__(self) -> None:
        self._values_left = _MOST_VALUES
        self._open: list[int] = []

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
            case Reference() | complex():
                return str(value)
            case Tensor():
                return _tensor(value)
            case Module():
                return f"<{value.class_name}>"
            case Record() if value.class_name.startswith("pathlib."):
                return "/".join(part for part in value.args if isinstance(part, str)).replace("//", "/")
        return self._container(value)

    def _container(self, value: object) -> Any:
        held = members(value)
        if isinstance(value, set | frozenset):
            held = dict(enumerate(sorted(step_name(member, 0) for member in value)))
        if "param_groups" in held:
            held = {"param_groups": [_settings(group) for group in members(held["param_groups"]).values()]}
        is_too_much = len(held) > min(_MOST_MEMBERS, self._values_left) or len(self._open) == _MOST_DEPTH
        if id(value) in self._open or is_too_much:
            return f"<{plural(len(held), 'item')}>"
        self._open.append(id(value))
        described = {step_name(key, n): self.of(member) for n, (key, member) in enumerate(held.items())}
        self._open.pop()
        if isinstance(value, Record) and not (value.items or value.fields):
            arguments = ", ".join(map(str, described.values()))[:_MOST_CHARACTERS]
            return list(described.values()) if value.elements else f"{value.class_name}({arguments})"
        return described if isinstance(value, dict | Record) else list(described.values())


def _settings(group: object) -> dict[object, object]:
    return {key: value for key, value in members(group).items() if key not in ("params", "param_names")}


def _tensor(tensor: Tensor) -> object:
    """A score or a step is often saved as a tensor of one value."""
    if tensor.numel == 1 and tensor.storage and tensor.storage.nbytes <= 8 and tensor.dtype.name in _SCALAR_LAYOUTS:
        with suppress(UnreadableError):
            return struct.unpack(_SCALAR_LAYOUTS[tensor.dtype.name], tensor.read())[0]
    return f"<{tensor.dtype} {shape_text(tensor.shape)}>"
