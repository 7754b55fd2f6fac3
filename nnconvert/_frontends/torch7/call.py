"""One run of one module: its fields, checked as they are read, and the memory that its output lands in."""

from collections.abc import Callable
from typing import Any

from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect
from nnconvert._layers.norm import Affine
from nnconvert._layers.value import Value
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape, Tensor

_LARGEST_INTEGER = 1 << 31


class Call:
    """A field with no `default` is required. Defaults are what a class did before it had that field."""

    def __init__(self, walk: Walk, module: Module) -> None:
        self.walk, self.b, self.outputs, self.module = walk, walk.b, walk.outputs, module

    def has(self, name: str) -> bool:
        return name in self.module.attributes

    def flag(self, name: str, default: bool = False) -> bool:
        """In Lua all but false and nil is true, even 0."""
        return self.module.attributes.get(name, default) is not False

    def number(self, name: str, default: float | None = None) -> float:
        value: float = self._field(name, default, "number", lambda v: type(v) in (int, float) and v == v)
        return value

    def integer(self, name: str, default: int | None = None) -> int:
        value: int = self._field(name, default, "whole number", is_integer)
        return value

    def count(self, name: str, default: int | None = None) -> int:
        value: int = self._field(name, default, "whole number above 0", lambda v: is_integer(v) and v > 0)
        return value

    def sizes(self, name: str) -> Shape:
        """One may be -1."""
        return tuple(self.items(name, "size", lambda v: is_integer(v) and (v > 0 or v == -1)))

    def items(self, name: str, kind: str, fits: Callable[[Any], bool]) -> list[Any]:
        value: list[Any] = self._field(name, None, f"list of {kind}s", lambda v: type(v) is list and all(map(fits, v)))
        return value

    def index(self, name: str) -> int:
        """From 0, where the field counts from 1. A negative one counts from the end in both."""
        value: int = self._field(name, None, "position", lambda v: is_integer(v) and v != 0)
        return value - 1 if value > 0 else value

    def axis(self, x: Value, name: str, sample_rank: str = "nInputDims") -> int:
        """Where the field `sample_rank` is set, the axis is one of a sample's, and moves up in a batch."""
        index = self.index(name)
        if self.has(sample_rank) and index >= 0:
            rank = self.count(sample_rank)
            index += x.rank == rank + 1
        return expect.axis(self.b, x, index)

    def leading_axes(self, x: Value) -> int:
        """How many axes of `x` come before the last `numInputDims`."""
        rank = self.count("numInputDims") if self.has("numInputDims") else x.rank
        expect.rank_from(self.b, x, rank)
        return x.rank - rank

    def tensor(self, name: str) -> Tensor:
        if name not in self.module.own_tensors():
            raise self.b.unsupported(f"its {name} is missing")
        return self.module.own_tensors()[name]

    @property
    def affine(self) -> Affine:
        return Affine(self.module.parameters.get("weight"), self.module.parameters.get("bias"))

    def in_place(self, x: Value, result: Value) -> Value:
        if x in self.walk.strided:
            self.walk.strided.add(result)
        return self.walk.memory.overwrite(x, result)

    def _field(self, name: str, default: object, kind: str, fits: Callable[[Any], bool]) -> Any:
        value = self.module.attributes.get(name, default)
        if not fits(value):
            raise self.b.unsupported(f"its {name} is {'missing' if value is None else f'no {kind}'}")
        return value


Rule = Callable[[Call, Value], Value]


def is_integer(value: object) -> bool:
    return type(value) is int and abs(value) < _LARGEST_INTEGER
