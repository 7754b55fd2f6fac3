"""In Torch7 and BigDL a module has one `output`, so running it again changes what it gave before."""

from collections.abc import Sequence
from dataclasses import replace

from nnconvert._layers.builder import Builder
from nnconvert._layers.memory import Memory
from nnconvert._layers.value import Data, Value, leaves
from nnconvert._model.module import Module


class Outputs:
    def __init__(self, b: Builder, memory: Memory) -> None:
        self._b, self._memory = b, memory
        self._buffers: dict[Module, Value] = {}
        self._given: dict[Module, Data] = {}

    def in_own_buffer(self, result: Value, still_read: Sequence[Value] = ()) -> Value:
        """A copy, even of an unchanged input. `still_read` are the inputs that the module needs while it writes."""
        result = replace(result)
        buffer = self._buffers.setdefault(self._b.place.module, result)
        if any(self._memory.is_shared(buffer, x) for x in still_read):
            raise self._b.unsupported("it is fed its own output, which it overwrites as it runs")
        return self._memory.overwrite(buffer, result)

    def give(self, result: Data) -> Data:
        """`result`, now the module's `output`. Its earlier result is given up: classes differ on what that holds."""
        module = self._b.place.module
        for earlier, later in zip(leaves(self._given.get(module, ())), leaves(result), strict=False):
            self._memory.give_up(earlier, later)
        self._given[module] = result
        return result
