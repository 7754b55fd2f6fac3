"""Fully connected layers and lookup tables."""

import math

from nnconvert._layers import arithmetic, expect, layout
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import product, sample
from nnconvert._layers.value import Value
from nnconvert._model.dtype import INT64
from nnconvert._model.tensor import Tensor

_RENORM_EPS = 1e-7


def linear(b: Builder, x: Value, weight: Tensor, bias: Tensor | None, prefix: str = "") -> Value:
    """Over the last axis. `weight` is [out, in]; `prefix` goes before the constants' names."""
    outputs, inputs = matrix_shape(b, weight, f"{prefix}weight")
    expect.weight_shape(b, bias, f"{prefix}bias", (outputs,))
    expect.size(b, x, -1, inputs)
    shape = (*x.shape[:-1], outputs)
    b.multiply_adds += sample(product(shape)) * inputs
    matrix, offset = b.weight(weight, f"{prefix}weight"), b.weight(bias, f"{prefix}bias") if bias else None
    if x.rank == 2:
        return b.emit("Gemm", x, matrix, offset, shape=shape, transB=1)
    # A Transpose node, which runtimes fold, lets the weight stream as stored and stay tied.
    y = b.emit("MatMul", x, b.emit("Transpose", matrix, shape=(inputs, outputs), perm=[1, 0]), shape=shape)
    return b.emit("Add", y, offset) if offset else y


def project(b: Builder, x: Value, kernel: Tensor, bias: Tensor | None, prefix: str = "") -> Value:
    """As `linear`, for a `kernel` that is stored as [in, out]."""
    inputs, outputs = matrix_shape(b, kernel, f"{prefix}kernel")
    expect.size(b, x, -1, inputs)
    shape = (*x.shape[:-1], outputs)
    b.multiply_adds += sample(product(shape)) * inputs
    y = b.emit("MatMul", x, b.weight(kernel, f"{prefix}kernel"), shape=shape)
    return arithmetic.add(b, y, b.weight(bias, f"{prefix}bias")) if bias else y


def lookup(
    b: Builder, x: Value, weight: Tensor, first_index: int = 0, max_norm: float | None = None, norm_type: float = 2
) -> Value:
    """The rows of `weight` that `x` names. Rows whose norm is above `max_norm` are scaled down to it."""
    count, _ = matrix_shape(b, weight, "weight")
    indices = b.indices(x, first_index, first_index + count - 1)
    if first_index:
        indices = arithmetic.binary(b, "Sub", indices, first_index, INT64)
    rows = layout.take(b, b.weight(weight, "weight"), 0, indices)
    if max_norm is None:
        return rows
    norms = arithmetic.vector_norm(b, rows, -1, norm_type)
    shrink = arithmetic.divide(b, max_norm, arithmetic.add(b, norms, _RENORM_EPS))
    factors = arithmetic.where(b, arithmetic.compare(b, "Greater", norms, max_norm), shrink, 1)
    return arithmetic.multiply(b, rows, factors)


def pool_bags(b: Builder, indices: Value, rows: Value, op: arithmetic.Reduction, padding: int | None) -> Value:
    """Reduces [bags, items, width] rows over their items. Those at the index `padding` do not count."""
    if padding is None:
        return arithmetic.reduce(b, op, rows, [1])
    is_padding = arithmetic.compare(b, "Equal", layout.unsqueeze(b, indices, 2), padding, INT64)
    counts = arithmetic.reduce(b, "Sum", arithmetic.where(b, is_padding, 0, 1), [1])
    if op == "Max":
        largest = arithmetic.reduce(b, op, arithmetic.where(b, is_padding, -math.inf, rows), [1])
        return arithmetic.where(b, arithmetic.compare(b, "Greater", counts, 0), largest, 0)
    sums = arithmetic.reduce(b, "Sum", arithmetic.where(b, is_padding, 0, rows), [1])
    return arithmetic.divide(b, sums, arithmetic.binary(b, "Max", counts, 1)) if op == "Mean" else sums


def matrix_shape(b: Builder, weight: Tensor, role: str) -> tuple[int, int]:
    if len(weight.shape) != 2 or not weight.numel:
        raise b.unsupported(f"its {role} is no matrix")
    return weight.shape[0], weight.shape[1]
