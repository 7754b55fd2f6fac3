"""Pooling to a given output size. Output i of m reads from floor(i * n / m) up to ceil((i + 1) * n / m)."""

from collections.abc import Sequence
from typing import NamedTuple

from nnconvert._layers import layout, pool, sliding
from nnconvert._layers.arithmetic import binary, compare, divide, positions, reduce, where
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim, Dims, known, product, sample, samples
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis
from nnconvert._model.dtype import INT64
from nnconvert._model.graph import Window


class _Windows(NamedTuple):
    """One axis's windows, as rows of equal length that repeat their last element."""

    indices: Value
    is_own: Value  # false for the repeats
    lengths: Value


def adaptive_pool(b: Builder, x: Value, sizes: Sequence[Dim | None], *, maximum: bool = False) -> Value:
    """A channels-first batch, pooled to the given sizes. A size of None keeps that axis as it is."""
    inputs, outputs = _sizes(b, x, sizes)
    if all(known(size) == 1 for size in outputs):
        return pool.global_pool(b, x, len(sizes), maximum=maximum)
    if all(known(n) and known(m) and sample(n) % sample(m) == 0 for n, m in zip(inputs, outputs, strict=True)):
        axes = [Axis(n // m, n // m) for n, m in zip(samples(inputs), samples(outputs), strict=True)]
        return pool.max_pool(b, x, axes) if maximum else pool.average_pool(b, x, axes)
    for axis, size in enumerate(outputs, 2):
        if size is not x.shape[axis]:
            windows = _windows(b, x.shape[axis], size)
            rows = layout.take(b, x, axis, windows.indices)
            x = reduce(b, "Max", rows, [axis + 1]) if maximum else _mean(b, rows, axis + 1, windows)
    return x


def adaptive_max_pool_with_indices(b: Builder, x: Value, sizes: Sequence[Dim | None]) -> tuple[Value, Value]:
    """The indices are as those of `pool.max_pool_with_indices`."""
    inputs, outputs = _sizes(b, x, sizes)
    places = layout.reshape(b, positions(b, product(inputs)), inputs)
    indices = b.emit("Expand", places, b.sizes(x.shape), shape=x.shape)
    for axis, size in reversed(list(enumerate(outputs, 2))):  # from the last, so that a tie goes to the first element
        windows = _windows(b, x.shape[axis], size)
        rows, row_indices = (layout.take(b, value, axis, windows.indices) for value in (b.floats(x), indices))
        shape = layout.resized(rows.shape, axis + 1, 1)
        best = b.emit("ArgMax", rows, shape=shape, dtype=INT64, axis=axis + 1)
        x = reduce(b, "Max", rows, [axis + 1])
        picked = b.emit("GatherElements", row_indices, best, shape=shape, dtype=INT64, axis=axis + 1)
        indices = layout.squeeze(b, picked, axis + 1)
    return x, indices


def _sizes(b: Builder, x: Value, sizes: Sequence[Dim | None]) -> tuple[Dims, Dims]:
    """The input's and the output's sizes. It records the window, a typical one where they do not divide."""
    inputs = sliding.spatial_sizes(b, x, len(sizes))
    outputs = tuple(n if m is None else m for n, m in zip(inputs, sizes, strict=True))
    pairs = list(zip(samples(inputs), samples(outputs), strict=True))
    kernel, stride = tuple(-(-n // m) for n, m in pairs), tuple(max(n // m, 1) for n, m in pairs)
    b.window = Window(kernel, stride, (1,) * len(pairs), ((0, 0),) * len(pairs))
    return inputs, outputs


def _windows(b: Builder, size: Dim, count: Dim) -> _Windows:
    n, m = b.sizes([size]), b.sizes([count])
    scaled = binary(b, "Mul", layout.unsqueeze(b, positions(b, count), 1), n, INT64)
    first = binary(b, "Div", scaled, m, INT64)
    last = binary(b, "Div", binary(b, "Add", scaled, b.sizes([size - 1]), INT64), m, INT64)
    longest = (size + count - 2) // count + 1
    places = binary(b, "Add", first, positions(b, longest), INT64)
    lengths = binary(b, "Add", binary(b, "Sub", last, first, INT64), 1, INT64)
    return _Windows(binary(b, "Min", places, last, INT64), compare(b, "LessOrEqual", places, last, INT64), lengths)


def _mean(b: Builder, rows: Value, axis: int, windows: _Windows) -> Value:
    trailing = (1,) * (rows.rank - 1 - axis)
    is_own, lengths = (layout.reshape(b, v, v.shape + trailing) for v in (windows.is_own, windows.lengths))
    return reduce(b, "Sum", where(b, is_own, divide(b, rows, lengths), 0), [axis])
