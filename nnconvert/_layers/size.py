"""Sizes that may differ from run to run.

A `Size` is no int, so it cannot slip into an attribute or a constant. There are three ways to get a number out:
`Builder.sizes` computes it when the model runs, `Builder.pin` fixes the input axes that it follows from, and
`sample` gives today's value, which may decide an error or a count but never what is emitted.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

from nnconvert._model.tensor import Shape

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Max": max,
}

# In place of an input's number, for a size that the inputs' values decide.
BY_VALUE = -1


@dataclass(eq=False)
class InputAxis:
    input: int
    axis: int
    size: int
    role: str | None = None  # such as 'height', once a layer has shown it
    is_fixed: bool = False


@dataclass(eq=False, repr=False)
class Size:
    sample: int
    depends: frozenset[InputAxis]
    formula: "tuple[str, Dim, Dim] | None" = None  # an ONNX operator and its operands
    seen_at: tuple[str, int] | None = None  # the latest value that has an axis of this size, and that axis
    input_axis: InputAxis | None = None  # the one that it always equals

    def __add__(self, other: "Dim") -> "Dim":
        return self if known(other) == 0 else _apply("Add", self, other)

    def __sub__(self, other: "Dim") -> "Dim":
        return self if known(other) == 0 else _apply("Sub", self, other)

    def __rsub__(self, other: int) -> "Dim":
        return _apply("Sub", other, self)

    def __mul__(self, other: "Dim") -> "Dim":
        return self if known(other) == 1 else _apply("Mul", self, other)

    def __floordiv__(self, other: "Dim") -> "Dim":
        """For operands that are not negative: at run time it rounds toward zero."""
        return self if known(other) == 1 else _apply("Div", self, other)

    def __rfloordiv__(self, other: int) -> "Dim":
        return _apply("Div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Dim = int | Size
Dims = tuple[Dim, ...]


def sample(dim: Dim) -> int:
    return dim.sample if isinstance(dim, Size) else dim


def samples(dims: Iterable[Dim]) -> Shape:
    return tuple(map(sample, dims))


def free_axes(*dims: Dim) -> frozenset[InputAxis]:
    """The input axes, not fixed so far, that any of `dims` follows from."""
    return frozenset(axis for dim in dims if isinstance(dim, Size) for axis in dim.depends if not axis.is_fixed)


def known(dim: Dim) -> int | None:
    """The size, if it is the same in every run."""
    return None if free_axes(dim) else sample(dim)


def product(dims: Iterable[Dim]) -> Dim:
    one: Dim = 1
    return reduce(operator.mul, dims, one)


def larger(left: Dim, right: Dim) -> Dim:
    return _apply("Max", left, right)


def follows(value: int, *dims: Dim) -> Dim:
    """A size that a node works out from `dims` for itself, and that is `value` today."""
    depends = free_axes(*dims)
    return Size(value, depends) if depends else value


def counted(most: int) -> Size:
    """A size that the inputs' values decide, such as a number of detections. Its sample is the most that it can be."""
    return Size(most, frozenset({InputAxis(BY_VALUE, 0, most)}))


def is_counted(dim: Dim) -> bool:
    return any(axis.input == BY_VALUE for axis in free_axes(dim))


def _apply(op: str, left: Dim, right: Dim) -> Dim:
    value = _ARITHMETIC[op](sample(left), sample(right))
    depends = free_axes(left, right)
    return Size(value, depends, (op, left, right)) if depends else value
