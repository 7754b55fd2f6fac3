"""Normalisations, as they run in evaluation mode. Channels are on axis 1; a missing weight or bias is left out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnconvert._layers import expect, layout
from nnconvert._layers.arithmetic import (
    add,
    compare,
    divide,
    filled,
    multiply,
    positions,
    power,
    reduce,
    subtract,
    vector_norm,
    where,
)
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import known
from nnconvert._layers.value import Value
from nnconvert._model.dtype import INT64
from nnconvert._model.tensor import Tensor


class Affine(NamedTuple):
    weight: Tensor | None = None
    bias: Tensor | None = None


def batch_norm(b: Builder, x: Value, mean: Tensor, variance: Tensor, affine: Affine, eps: float) -> Value:
    """`x` normalised by stored statistics."""
    expect.weight_shape(b, mean, "running_mean", (mean.numel,))
    expect.weight_shape(b, variance, "running_var", mean.shape)
    expect.size(b, x, 1, mean.numel)
    statistics = b.weight(mean, "running_mean"), b.weight(variance, "running_var")
    return b.emit("BatchNormalization", x, *_gain_and_offset(b, affine, mean.shape), *statistics, epsilon=float(eps))


def batch_statistics_norm(b: Builder, x: Value, affine: Affine, eps: float) -> Value:
    """`x` normalised by the statistics of the batch itself."""
    expect.rank_from(b, x, 2)
    return scale_channels(b, _standardize(b, x, [0, *range(2, x.rank)], eps), affine)


def instance_norm(b: Builder, x: Value, affine: Affine, eps: float) -> Value:
    expect.rank_from(b, x, 3)
    if stored := affine.weight or affine.bias:
        expect.size(b, x, 1, stored.numel)
    if (channels := known(x.shape[1])) is None:
        return _standardize(b, x, range(2, x.rank), eps)
    return b.emit("InstanceNormalization", x, *_gain_and_offset(b, affine, (channels,)), epsilon=float(eps))


def group_norm(b: Builder, x: Value, groups: int, affine: Affine, eps: float) -> Value:
    """`x` normalised in groups of channels. It avoids GroupNormalization, whose meaning changed in opset 21."""
    if stored := affine.weight or affine.bias:
        expect.size(b, x, 1, stored.numel)
    expect.multiple(b, x, 1, groups)
    grouped = instance_norm(b, layout.reshape(b, x, (x.shape[0], groups, -1)), Affine(), eps)
    return scale_channels(b, layout.reshape(b, grouped, x.shape), affine)


def layer_norm(b: Builder, x: Value, shape: Sequence[int], affine: Affine, eps: float) -> Value:
    """Over the last axes, which have this `shape`."""
    _expect_last_axes(b, x, shape)
    return b.emit("LayerNormalization", x, *_gain_and_offset(b, affine, shape), axis=-len(shape), epsilon=float(eps))


def rms_norm(b: Builder, x: Value, shape: Sequence[int], weight: Tensor | None, eps: float) -> Value:
    _expect_last_axes(b, x, shape)
    expect.weight_shape(b, weight, "weight", shape)
    y = _divide_by_root_mean_square(b, x, range(-len(shape), 0), eps)
    return multiply(b, y, b.weight(weight, "weight")) if weight else y


def local_response_norm(b: Builder, x: Value, size: int, alpha: float, beta: float, k: float) -> Value:
    """x / (k + alpha * mean of squares over `size` channels) ** beta. An even window reaches further back."""
    expect.rank_from(b, x, 3)
    if size % 2 and x.rank == 4 and alpha > 0 and beta > 0:  # all that onnxruntime's LRN takes
        return b.emit("LRN", x, size=size, alpha=float(alpha), beta=float(beta), bias=float(k))
    squares = layout.flatten(b, multiply(b, x, x), 2)
    means = layout.reshape(b, _channel_means(b, squares, size // 2, (size - 1) // 2), x.shape)
    return divide(b, x, power(b, add(b, multiply(b, means, alpha), k), beta))


def cross_map_norm(b: Builder, x: Value, size: int, alpha: float, beta: float, k: float) -> Value:
    """As PyTorch's CrossMapLRN2d, whose running sum never lets go of channel 0 and rounds an even size down."""
    expect.rank(b, x, 4)
    reach = (size - 1) // 2
    squares = layout.flatten(b, multiply(b, x, x), 2)
    first = layout.narrow(b, squares, 1, 0, 1)
    others = where(b, compare(b, "Greater", layout.unsqueeze(b, positions(b, x.shape[1]), 1), 0, INT64), squares, 0)
    sums = add(b, multiply(b, _channel_means(b, others, reach, reach), 2 * reach + 1), first)
    return divide(b, x, power(b, add(b, multiply(b, layout.reshape(b, sums, x.shape), alpha / size), k), beta))


def unit_length(b: Builder, x: Value, axis: int, p: float, eps: float) -> Value:
    """`x` divided by its p-norm. As in Torch7 and BigDL, `eps` is added before the root is taken."""
    if p == math.inf:
        return divide(b, x, add(b, vector_norm(b, x, axis, p), eps))
    total = reduce(b, "Sum", power(b, b.emit("Abs", x), p), [axis], keep=True)
    return divide(b, x, power(b, add(b, total, eps), 1 / p))


def scale_channels(b: Builder, x: Value, affine: Affine) -> Value:
    """x * weight + bias, each with one value a channel."""
    for apply, role, tensor in ((multiply, "weight", affine.weight), (add, "bias", affine.bias)):
        if tensor:
            expect.size(b, x, 1, tensor.numel)
            x = apply(b, x, b.weight(tensor.reshape((tensor.numel, *[1] * (x.rank - 2))), role))
    return x


def _channel_means(b: Builder, x: Value, before: int, after: int) -> Value:
    """Over a window along axis 1 of three, with zeros beyond its ends."""
    x = layout.unsqueeze(b, x, 1)
    options: dict[str, Any] = {
        "kernel_shape": [before + 1 + after, 1],
        "pads": [before, 0, after, 0],
        "count_include_pad": 1,
    }
    return layout.squeeze(b, b.emit("AveragePool", x, **options), 1)


def _gain_and_offset(b: Builder, affine: Affine, shape: Sequence[int]) -> tuple[Value, Value]:
    expect.weight_shape(b, affine.weight, "weight", shape)
    expect.weight_shape(b, affine.bias, "bias", shape)
    gain = b.weight(affine.weight, "weight") if affine.weight else filled(b, shape, 1)
    return gain, b.weight(affine.bias, "bias") if affine.bias else filled(b, shape, 0)


def _expect_last_axes(b: Builder, x: Value, shape: Sequence[int]) -> None:
    if not shape:
        raise b.unsupported("it normalises over no axis")
    expect.rank_from(b, x, len(shape))
    for axis, size in enumerate(shape, -len(shape)):
        expect.size(b, x, axis, size)


def _standardize(b: Builder, x: Value, axes: Sequence[int], eps: float) -> Value:
    return _divide_by_root_mean_square(b, subtract(b, x, reduce(b, "Mean", x, axes, keep=True)), axes, eps)


def _divide_by_root_mean_square(b: Builder, x: Value, axes: Sequence[int], eps: float) -> Value:
    x = b.floats(x)
    return divide(b, x, power(b, add(b, reduce(b, "Mean", multiply(b, x, x), axes, keep=True), eps), 0.5))
