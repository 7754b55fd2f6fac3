"""numpy's basic indexing: x[..., 0], x[:, None], x[:, ::-1]."""

from collections.abc import Sequence
from types import EllipsisType

from nnconvert._layers import expect, layout
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim, follows, sample
from nnconvert._layers.value import Value

Index = int | slice | EllipsisType | None
_END = (1 << 63) - 1


def index(b: Builder, x: Value, key: Sequence[Index]) -> Value:
    taken = sum(isinstance(item, int | slice) for item in key)
    expect.rank_from(b, x, taken)
    if sum(item is Ellipsis for item in key) > 1:
        raise b.unsupported("its index holds two ellipses")
    axis, skipped = 0, x.rank - taken
    for item in key:
        if isinstance(item, int):
            x = layout.select(b, x, axis, item)
        elif isinstance(item, slice):
            x, axis = take_slice(b, x, axis, item), axis + 1
        elif item is None:
            x, axis = layout.unsqueeze(b, x, axis), axis + 1
        else:
            axis += skipped
    return x


def take_slice(b: Builder, x: Value, axis: int, part: slice) -> Value:
    """`axis` counts from 0."""
    step, size = 1 if part.step is None else part.step, x.shape[axis]
    is_whole = part.start is None and part.stop is None and abs(step) == 1
    if step == 0:
        raise b.unsupported("its slice has a step of 0")
    if is_whole and step == 1:
        return x
    length: Dim = size if is_whole else follows(len(range(sample(size))[part]), size)
    start = (0 if step > 0 else -1) if part.start is None else part.start
    stop = (_END if step > 0 else -_END) if part.stop is None else part.stop
    bounds = (b.vector([number]) for number in (start, stop, axis, step))
    return b.emit("Slice", x, *bounds, shape=layout.resized(x.shape, axis, length))


def flip(b: Builder, x: Value, axis: int) -> Value:
    return take_slice(b, x, expect.axis(b, x, axis), slice(None, None, -1))
