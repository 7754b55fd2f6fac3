"""Layers that reshape, slice, pad or reduce along axes."""

import math
from collections.abc import Callable, Sequence

from nnconvert._frontends.bigdl.call import Call, Classes
from nnconvert._layers import arithmetic, expect, layout, pad, resize
from nnconvert._layers.size import Dim, product, sample, samples
from nnconvert._layers.value import Value


def _viewed(c: Call, shape: Sequence[Dim]) -> Value:
    return c.walk.memory.reshaped(c.x, layout.reshape(c.b, c.x, shape))


def _sizes(c: Call, name: str) -> list[int]:
    sizes = c.integers(name)
    if min(sizes, default=0) < 1:
        raise c.refusal(name)
    expect.rank_from(c.b, c.x, 1)
    return sizes


def _is_one_sample(x: Value, sizes: Sequence[int]) -> bool:
    shape = samples(x.shape)
    return math.prod(shape) == math.prod(sizes) and shape[0] != 1


def _reshape(c: Call) -> Value:
    sizes = _sizes(c, "size")
    has_batch = c.flag("batchMode", not _is_one_sample(c.x, sizes))
    return _viewed(c, (c.x.shape[0], *sizes) if has_batch else sizes)


def _view(c: Call) -> Value:
    """All axes before those that make up `sizes` become the batch.

    BigDL drops a batch of one unless `setNumInputDims` was called, which its protobuf forgets. Here it always stays.
    """
    sizes, shape = _sizes(c, "sizes"), c.x.shape
    if _is_one_sample(c.x, sizes):
        return _viewed(c, sizes)
    fitting = (axis for axis in range(1, len(shape)) if sample(product(shape[axis:])) == math.prod(sizes))
    return _viewed(c, (product(shape[: next(fitting, 1)]), *sizes))


def _infer_reshape(c: Call) -> Value:
    """A 0 copies the input's size at the same place in `size`, even where a batch axis goes before."""
    sizes = c.integers("size")
    shape = [size or c.x.shape[expect.axis(c.b, c.x, axis)] for axis, size in enumerate(sizes)]
    return _viewed(c, [*c.x.shape[:1], *shape] if c.flag("batchMode") else shape)


def _squeeze(c: Call) -> Value:
    dimensions = c.integers("dims")
    if len(dimensions) != 1 or dimensions[0] < 1:
        raise c.refusal("dims")
    expect.rank_from(c.b, c.x, 2)
    return c.walk.memory.reshaped(c.x, layout.squeeze(c.b, c.x, dimensions[0] - 1 + c.flag("batchMode")))


def _unsqueeze(c: Call) -> Value:
    places, sample_rank = c.integers("pos"), c.integer("numInputDims")
    if len(places) != 1 or places[0] < 1:
        raise c.refusal("pos")
    expect.rank_from(c.b, c.x, sample_rank)
    leading = c.x.rank - sample_rank if sample_rank > 0 else 0
    return c.walk.memory.reshaped(c.x, layout.unsqueeze(c.b, c.x, leading + places[0] - 1))


def _transpose(c: Call) -> Value:
    x, pairs = c.x, c.setting("permutations")
    for pair in pairs if isinstance(pairs, list) else [None]:
        match pair:
            case [int(first), int(second)] if min(first, second) > 0:
                x = layout.swap_axes(c.b, x, first - 1, second - 1)
            case _:
                raise c.refusal("permutations")
    return x


def _select(c: Call) -> Value:
    index = c.integer("index")
    if index == 0:
        raise c.refusal("index")
    expect.rank_from(c.b, c.x, 2)
    return layout.select(c.b, c.x, c.axis("dimension", c.x), index if index < 0 else index - 1)


def _narrow(c: Call) -> Value:
    axis, start, length = c.axis("dimension", c.x), c.integer("offset") - 1, c.integer("length")
    if start < 0 or length == 0:
        raise c.refusal("offset" if start < 0 else "length")
    return (
        layout.crop(c.b, c.x, axis, start, -length - 1) if length < 0 else layout.narrow(c.b, c.x, axis, start, length)
    )


def _padding(c: Call) -> Value:
    c.only("nIndex", 1)
    if c.integer("dim") < 1:
        raise c.refusal("dim")
    axis = c.integer("dim") - (c.x.rank == c.integer("nInputDim"))
    return pad.at_one_end(c.b, c.x, axis, c.integer("pad"), c.number("value"))


def _zero_padding(c: Call) -> Value:
    expect.rank(c.b, c.x, 4, 3)
    top, bottom, left, right = (c.integer(f"pad{side}") for side in ("Top", "Bottom", "Left", "Right"))
    return pad.pad(c.b, c.x, [(top, bottom), (left, right)])


def _upsampling(c: Call) -> Value:
    factors = _sizes(c, "size")
    expect.rank(c.b, c.x, 4)
    if len(factors) != 2:
        raise c.refusal("size")
    return c.on_maps(2, lambda x: resize.resize_by(c.b, x, factors, "nearest"))


def _sum(c: Call) -> Value:
    if c.integer("dimension") < 0 < c.integer("nInputDims"):  # BigDL would count the batch twice
        raise c.refusal("dimension")
    expect.rank_from(c.b, c.x, 2)
    op: arithmetic.Reduction = "Mean" if c.module.type == "Mean" or c.flag("sizeAverage") else "Sum"
    return arithmetic.reduce(c.b, op, c.x, [c.axis("dimension", c.x, "nInputDims")], keep=not c.flag("squeeze", True))


def _extreme(op: arithmetic.Reduction) -> Callable[[Call], Value]:
    def lower(c: Call) -> Value:
        expect.rank_from(c.b, c.x, 2)
        return arithmetic.reduce(c.b, op, c.x, [c.axis("dim", c.x, "numInputDims")])

    return lower


CLASSES: Classes = {
    "Reshape": _reshape,
    "View": _view,
    "InferReshape": _infer_reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Select": _select,
    "Narrow": _narrow,
    "Padding": _padding,
    "SpatialZeroPadding": _zero_padding,
    "UpSampling2D": _upsampling,
    "Sum": _sum,
    "Mean": _sum,
    "Max": _extreme("Max"),
    "Min": _extreme("Min"),
}
