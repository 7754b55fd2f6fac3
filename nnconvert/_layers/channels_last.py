"""Runs of channels-last layers, with one transpose at each end.

Each layer takes and gives channels-last values, but remembers the channels-first form that it computed. The next layer
starts from that form, so nothing reads the transposes in between, and they are not written.
"""

from collections.abc import Callable, Sequence

from nnconvert._layers import expect, layout
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Size, known
from nnconvert._layers.value import Value


def apply(b: Builder, x: Value, layer: Callable[[Value], Value]) -> Value:
    """The result of a channels-first `layer` on a batch whose channels come last."""
    return last(b, layer(first(b, x)))


def first(b: Builder, x: Value) -> Value:
    """`x` with its channels moved to axis 1."""
    x.channels_first = x.channels_first or _moved(b, x, -1, 1)
    return x.channels_first


def last(b: Builder, maps: Value) -> Value:
    """`maps` with its channels moved from axis 1 to the end."""
    if maps.rank < 3:
        return maps
    x = _moved(b, maps, 1, -1)
    x.channels_first = maps
    for axis, dim in enumerate(maps.shape):
        if isinstance(dim, Size):
            dim.seen_at = maps.name, axis  # measuring `x` would keep its transpose alive
    return x


def elementwise(b: Builder, operands: Sequence[Value], compute: Callable[..., Value]) -> Value:
    """`compute(*operands)`, which broadcasts as numpy does, in the form that the operands already have."""
    rank = max(x.rank for x in operands)
    if rank < 3 or not any(x.channels_first for x in operands if x.rank == rank):
        return compute(*operands)
    widened = (x if x.rank in (0, rank) else layout.reshape(b, x, (*[1] * (rank - x.rank), *x.shape)) for x in operands)
    return last(b, compute(*(first(b, x) if x.rank else x for x in widened)))


def concat(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    rank, axis = parts[0].rank, expect.axis(b, parts[0], axis)
    if rank < 3 or any(part.rank != rank for part in parts) or not any(part.channels_first for part in parts):
        return layout.concat(b, parts, axis)
    moved_axis = 0 if axis == 0 else 1 if axis == rank - 1 else axis + 1
    return last(b, layout.concat(b, [first(b, part) for part in parts], moved_axis))


def _moved(b: Builder, x: Value, source: int, target: int) -> Value:
    """Past axes of size 1, a reshape does it."""
    shape = list(x.shape)
    channels = shape.pop(expect.axis(b, x, source))
    if x.rank < 3 or any(known(dim) != 1 for dim in shape[1:]):
        return layout.move_axis(b, x, source, target)
    shape.insert(target % x.rank, channels)
    return b.emit("Reshape", x, b.vector([0, *(known(dim) or -1 for dim in shape[1:])]), shape=shape)
