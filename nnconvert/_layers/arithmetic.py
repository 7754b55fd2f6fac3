"""Element-by-element arithmetic, and reductions. A plain number stands for a constant."""

from collections.abc import Sequence
from functools import reduce as fold
from typing import Literal

from nnconvert._layers import expect
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim, Dims, known
from nnconvert._layers.value import Value
from nnconvert._model.dtype import BOOL, INT64, DType

Operand = Value | float
Binary = Literal["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min"]
Comparison = Literal["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"]
Reduction = Literal["Sum", "Mean", "Max", "Min", "L1", "L2"]
_AXES_BECAME_AN_INPUT = 18


def binary(b: Builder, op: Binary, left: Operand, right: Operand, dtype: DType | None = None) -> Value:
    """Broadcasts over axes whose size is fixed at 1. Give `dtype` to compute in integers."""
    operands = [_value(b, operand, dtype) for operand in (left, right)]
    return b.emit(op, *operands, shape=_broadcast(b, operands), dtype=dtype)


def add(b: Builder, left: Operand, right: Operand) -> Value:
    return binary(b, "Add", left, right)


def subtract(b: Builder, left: Operand, right: Operand) -> Value:
    return binary(b, "Sub", left, right)


def multiply(b: Builder, left: Operand, right: Operand) -> Value:
    return left if isinstance(left, Value) and right == 1 else binary(b, "Mul", left, right)


def divide(b: Builder, left: Operand, right: Operand) -> Value:
    return binary(b, "Div", left, right)


def power(b: Builder, x: Value, exponent: float) -> Value:
    if exponent == 1:
        return x
    if exponent == 0.5:
        return b.emit("Sqrt", x)
    return multiply(b, x, x) if exponent == 2 else binary(b, "Pow", x, exponent)


def combine(b: Builder, op: Binary, parts: Sequence[Value]) -> Value:
    """Folds values of one shape from the left, with no broadcasting."""
    for part in parts[1:]:
        expect.same_shape(b, part, parts[0].shape)
    return fold(lambda left, right: b.emit(op, left, right), parts)


def compare(b: Builder, op: Comparison, left: Operand, right: Operand, dtype: DType | None = None) -> Value:
    operands = [_value(b, operand, dtype) for operand in (left, right)]
    return b.emit(op, *operands, shape=_broadcast(b, operands), dtype=BOOL)


def where(b: Builder, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    operands = [condition, _value(b, chosen), _value(b, otherwise)]
    return b.emit("Where", *operands, shape=_broadcast(b, operands))


def reduce(b: Builder, op: Reduction, x: Value, axes: Sequence[int], keep: bool = False) -> Value:
    """With `keep`, the reduced axes stay, with size 1."""
    axes = [expect.axis(b, x, axis) for axis in axes]
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep or axis not in axes]
    if op == "Sum" or b.opset >= _AXES_BECAME_AN_INPUT:
        return b.emit(f"Reduce{op}", x, b.vector(axes), shape=shape, keepdims=int(keep))
    return b.emit(f"Reduce{op}", x, shape=shape, axes=axes, keepdims=int(keep))


def vector_norm(b: Builder, x: Value, axis: int, p: float) -> Value:
    """The p-norm along an axis, which stays with size 1."""
    if p in (1, 2):
        return reduce(b, "L1" if p == 1 else "L2", x, [axis], keep=True)
    if abs(p) == float("inf"):
        return reduce(b, "Max" if p > 0 else "Min", b.emit("Abs", x), [axis], keep=True)
    if p == 0:
        return reduce(b, "Sum", b.emit("Sign", b.emit("Abs", x)), [axis], keep=True)
    return power(b, reduce(b, "Sum", power(b, b.emit("Abs", x), p), [axis], keep=True), 1 / p)


def positions(b: Builder, count: Dim) -> Value:
    """0, 1, ... up to `count`, in int64."""
    limit = b.emit("Squeeze", b.sizes([count]), shape=())
    return b.emit("Range", b.scalar(0, INT64), limit, b.scalar(1, INT64), shape=(count,), dtype=INT64)


def filled(b: Builder, shape: Sequence[Dim], number: float) -> Value:
    return b.emit("Expand", b.scalar(number), b.sizes(shape), shape=shape)


def _value(b: Builder, operand: Operand, dtype: DType | None = None) -> Value:
    if not isinstance(operand, Value):
        return b.scalar(operand, dtype)
    return operand if dtype else b.floats(operand)


def _broadcast(b: Builder, operands: Sequence[Value]) -> Dims:
    shape: list[Dim] = [1] * max(operand.rank for operand in operands)
    for operand in operands:
        for index, dim in enumerate(operand.shape):
            place = index - operand.rank
            if known(shape[place]) == 1:
                shape[place] = dim
            elif known(dim) != 1:
                expect.same_size(b, operand, index, shape[place])
    return tuple(shape)
