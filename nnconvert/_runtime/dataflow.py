"""Follows which of a run's inputs each tensor's values come from."""

import linecache
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from nnconvert._runtime.call import flatten

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_PASSED_THROUGH = {"torch", "numpy", "nnconvert", "warnings"}  # their frames stand between the user's line and ours


class Dataflow(TorchFunctionMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.value_reads: list[str] = []  # the lines that take such values out into Python
        self._origins: Any = WeakTensorKeyDictionary()
        for position, tensor in enumerate(inputs):
            self._origins[tensor] = frozenset({position})

    def origins(self, value: Any) -> frozenset[int]:
        return frozenset().union(*(self._origins.get(tensor, ()) for tensor in flatten(value)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name.endswith("_like") or (name.startswith("new") and name != "new_tensor"):  # these take no values
            return result
        is_typed_after = name in ("to", "type_as", "expand_as", "view_as", "reshape_as")
        if origins := self.origins(args[:1] if is_typed_after else (args, kwargs)):
            is_written = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            for tensor in flatten((result, args[0], getattr(args[0], "_base", None)) if is_written else result):
                self._origins[tensor] = origins | self.origins(tensor)
            if name in _READS and (place := reading_line()):
                self.value_reads.append(place)
        return result


def reading_line() -> str | None:
    """None for torch's own layers, which its exporters know, and for a check that can only stop the run."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _PASSED_THROUGH:
        if str(frame.f_globals.get("__name__")).startswith("torch.nn."):
            return None
        frame = frame.f_back
    if frame is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    this, following = (linecache.getline(file, number).strip() for number in (line, line + 1))
    if this.startswith(("assert", "_assert(", "print(")) or (this.startswith("if ") and following.startswith("raise ")):
        return None
    return f"{Path(file).name}, line {line}"
