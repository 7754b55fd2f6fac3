"""A dict of tensors or an `nn.Module` as a Checkpoint. The caller's tensors are not copied."""

import sys
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UsageError
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.record import StateDict
from nnconvert._model.selection import select
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing


def is_torch_module(value: object) -> bool:
    """Whoever has one has imported torch, so nobody else need wait for that."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def checkpoint_of(source: Any) -> Checkpoint:
    """Every tensor in `source`, under its dotted path. Its `contents.notes` name what is no tensor."""
    if not (is_torch_module(source) or isinstance(source, Mapping)):
        kinds = "a path, a Checkpoint, a dict of tensors or an nn.Module"
        raise UsageError(f"the source must be {kinds}, not a {type(source).__name__}.")
    converter = _Converter()
    contents = Contents("memory", converter.convert(source, "", 0), [Path("<memory>")])
    if converter.left_out:
        contents.notes.append(f"left out, as they are no tensors: {listing(converter.left_out)}")
    return select(Path("model"), contents, None, all_tensors=True)


class _Converter:
    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._by_place: dict[Hashable, Tensor] = {}  # so that tied tensors stay tied

    def convert(self, value: Any, name: str, depth: int) -> Any:
        _limits.TREE_DEPTH.check(depth)
        value = value.state_dict() if is_torch_module(value) else value
        if isinstance(value, Mapping | list | tuple):
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            table = StateDict({key: self.convert(item, f"{name}.{key}", depth + 1) for key, item in entries})
            table.versions = getattr(value, "_metadata", None)
            return table
        if isinstance(value, Tensor):
            return value
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from nnconvert._runtime.tensors import from_torch, place_of

            tensor = from_torch(value, name[1:])
            return self._by_place.setdefault(place_of(value), tensor)
        if hasattr(value, "__array_interface__") and value.dtype.name in BY_NAME:
            from nnconvert._model.arrays import computed_tensor

            tensor = computed_tensor(BY_NAME[value.dtype.name], value.shape, lambda: [value])
            return self._by_place.setdefault(id(value), tensor)
        self.left_out.append(name[1:])
        return None
