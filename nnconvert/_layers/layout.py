"""Layers that move elements and compute nothing. Axes count from 0, or from the end if negative."""

from collections.abc import Callable, Sequence

from nnconvert import _limits
from nnconvert._layers import expect
from nnconvert._layers.builder import Builder
from nnconvert._layers.errors import Wanted
from nnconvert._layers.size import Dim, Dims, Size, free_axes, known, product, sample
from nnconvert._layers.value import Value
from nnconvert._model.dtype import INT64

_END = (1 << 63) - 1


def reshape(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1. Input axes that `x` follows from and `shape` does not get fixed."""
    shape = _with_rest(b, x, shape)
    if sample(product(shape)) != sample(product(x.shape)):
        shared = next((i for i, (old, new) in enumerate(zip(x.shape, shape, strict=False)) if old is not new), 0)
        expect.count(b, x, product(x.shape[shared:]), sample(product(shape[shared:])))
    b.pin(*(Size(axis.size, frozenset({axis})) for axis in free_axes(*x.shape) - free_axes(*shape)))
    if len(shape) == x.rank and all(map(_is_same, x.shape, shape)):
        return x
    # Reshape reads 0 as 'the size that this axis has', and one -1 as 'the rest'.
    target = [known(dim) or (0 if i < x.rank and dim is x.shape[i] else -1) for i, dim in enumerate(shape)]
    return b.emit("Reshape", x, b.vector(target) if target.count(-1) <= 1 else b.sizes(shape), shape=shape)


def flatten(b: Builder, x: Value, first: int, last: int = -1) -> Value:
    """Merges the axes from `first` to `last`."""
    first, last = expect.axis(b, x, first), expect.axis(b, x, last)
    if first > last:
        expect.rank_from(b, x, x.rank + 1)
    return reshape(b, x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def unflatten(b: Builder, x: Value, axis: int, sizes: Sequence[int]) -> Value:
    """Splits an axis. One size may be -1."""
    axis = expect.axis(b, x, axis)
    given = sample(product(size for size in sizes if size != -1))
    if -1 in sizes:
        expect.multiple(b, x, axis, given)
    else:
        expect.size(b, x, axis, given)
    parts = [x.shape[axis] // given if size == -1 else size for size in sizes]
    return reshape(b, x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))


def unsqueeze(b: Builder, x: Value, axis: int) -> Value:
    """`axis` is the new axis's place in the result."""
    expect.rank_from(b, x, axis if axis >= 0 else -axis - 1)
    axis %= x.rank + 1
    return b.emit("Unsqueeze", x, b.vector([axis]), shape=(*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(b: Builder, x: Value, axis: int) -> Value:
    axis = expect.axis(b, x, axis)
    expect.size(b, x, axis, 1)
    return b.emit("Squeeze", x, b.vector([axis]), shape=without(x.shape, axis))


def transpose(b: Builder, x: Value, order: Sequence[int]) -> Value:
    expect.rank(b, x, len(order))
    if list(order) == sorted(order):
        return x
    return b.emit("Transpose", x, shape=[x.shape[axis] for axis in order], perm=list(order))


def swap_axes(b: Builder, x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    first, second = expect.axis(b, x, first), expect.axis(b, x, second)
    order[first], order[second] = second, first
    return transpose(b, x, order)


def move_axis(b: Builder, x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(expect.axis(b, x, target), order.pop(expect.axis(b, x, source)))
    return transpose(b, x, order)


def channels_last(b: Builder, x: Value, layer: Callable[[Value], Value]) -> Value:
    """Applies a channels-first `layer` to a batch whose channels come last."""
    return move_axis(b, layer(move_axis(b, x, -1, 1)), 1, -1)


def batched(b: Builder, x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    """Applies a `layer` that needs `rank` axes to an input that may lack the batch axis."""
    expect.rank(b, x, rank, rank - 1)
    return layer(x) if x.rank == rank else squeeze(b, layer(unsqueeze(b, x, 0)), 0)


def narrow(b: Builder, x: Value, axis: int, start: Dim, length: Dim) -> Value:
    axis = expect.axis(b, x, axis)
    expect.at_least(b, x, axis, sample(x.shape[axis]) + 1 if sample(start) < 0 else sample(start + length))
    bounds = b.sizes([start]), b.sizes([start + length]), b.vector([axis])
    return b.emit("Slice", x, *bounds, shape=resized(x.shape, axis, length))


def crop(b: Builder, x: Value, axis: int, before: int, after: int) -> Value:
    """Cuts elements off both ends of an axis."""
    axis = expect.axis(b, x, axis)
    if not before and not after:
        return x
    expect.at_least(b, x, axis, before + after + 1)
    bounds = b.vector([before]), b.vector([-after or _END]), b.vector([axis])
    return b.emit("Slice", x, *bounds, shape=resized(x.shape, axis, x.shape[axis] - (before + after)))


def select(b: Builder, x: Value, axis: int, index: int) -> Value:
    """One slice, without its axis. A negative `index` counts from the end."""
    axis = expect.axis(b, x, axis)
    expect.at_least(b, x, axis, index + 1 if index >= 0 else -index)
    return take(b, x, axis, b.scalar(index, INT64))


def take(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    """The axes of `indices` take the place of `axis`, which counts from 0."""
    return b.emit("Gather", x, indices, shape=(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), axis=axis)


def unstack(b: Builder, x: Value, axis: int) -> tuple[Value, ...]:
    """Every slice along an axis, whose size that fixes."""
    (count,) = b.pin(x.shape[expect.axis(b, x, axis)])
    _limits.GRAPH_NODES.check(count)
    return tuple(select(b, x, axis, index) for index in range(count))


def concat(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = expect.axis(b, first, axis)
    if len(parts) == 1:
        return first
    length: Dim = 0
    for part in parts:
        expect.rank(b, part, first.rank)
        for index, dim in enumerate(first.shape):
            if index != axis:
                expect.same_size(b, part, index, dim)
        length += part.shape[axis]
    return b.emit("Concat", *parts, shape=resized(first.shape, axis, length), axis=axis)


def repeat(b: Builder, x: Value, axis: int, count: Dim) -> Value:
    """Adds an axis of `count` copies."""
    x = unsqueeze(b, x, axis)
    axis %= x.rank
    return b.emit("Expand", x, b.sizes(resized((1,) * x.rank, axis, count)), shape=resized(x.shape, axis, count))


def resized(shape: Dims, axis: int, size: Dim) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])


def without(shape: Dims, axis: int) -> Dims:
    return (*shape[:axis], *shape[axis + 1 :])


def _with_rest(b: Builder, x: Value, shape: Sequence[Dim]) -> Dims:
    """`shape` with its -1 worked out. Sizes on both sides cancel, so that the rest does not follow from them."""
    given = [dim for dim in shape if known(dim) != -1]
    if len(given) < len(shape) - 1 or any(sample(dim) < 1 for dim in given):
        raise b.unsupported("its target shape has an impossible size")
    if len(given) == len(shape):
        return tuple(shape)
    old = list(x.shape)
    for dim in [dim for dim in given if isinstance(dim, Size)]:
        if dim in old:
            old.remove(dim)
            given.remove(dim)
    total, step = product(old), product(given)
    if sample(total) % sample(step):
        wanted = Wanted(multiple_of=sample(step), found=sample(total))
        raise b.misfit(x, f"needs a multiple of {sample(step):,} elements", wanted)
    return tuple(total // step if known(dim) == -1 else dim for dim in shape)


def _is_same(left: Dim, right: Dim) -> bool:
    return left is right or (known(left) is not None and known(left) == known(right))
