"""Layers that reshape, slice, pad or reduce along axes."""

import math
from collections.abc import Sequence

from nnconvert._frontends.bigdl.settings import BigDLSettings, Rule
from nnconvert._frontends.settings import SMALLEST
from nnconvert._layers import arithmetic, expect, layout, pad, resize
from nnconvert._layers.size import Dim, product, sample, samples
from nnconvert._layers.value import Value


def _viewed(layer: BigDLSettings, x: Value, shape: Sequence[Dim]) -> Value:
    return layer.walk.memory.reshaped(x, layout.reshape(layer.b, x, shape))


def _sizes(layer: BigDLSettings, x: Value, name: str) -> tuple[int, ...]:
    sizes = layer.integers(name, least=SMALLEST)
    if min(sizes, default=0) < 1:
        raise layer.bad_setting(name)
    expect.rank_from(layer.b, x, 1)
    return sizes


def _is_one_sample(x: Value, sizes: Sequence[int]) -> bool:
    shape = samples(x.shape)
    return math.prod(shape) == math.prod(sizes) and shape[0] != 1


def _reshape(layer: BigDLSettings, x: Value) -> Value:
    sizes = _sizes(layer, x, "size")
    has_batch = layer.flag("batchMode", not _is_one_sample(x, sizes))
    return _viewed(layer, x, (x.shape[0], *sizes) if has_batch else sizes)


def _view(layer: BigDLSettings, x: Value) -> Value:
    """All axes before those that make up `sizes` become the batch.

    BigDL drops a batch of one unless `setNumInputDims` was called, which its protobuf forgets. Here it always stays.
    """
    sizes, shape = _sizes(layer, x, "sizes"), x.shape
    if _is_one_sample(x, sizes):
        return _viewed(layer, x, sizes)
    fitting = (axis for axis in range(1, len(shape)) if sample(product(shape[axis:])) == math.prod(sizes))
    return _viewed(layer, x, (product(shape[: next(fitting, 1)]), *sizes))


def _infer_reshape(layer: BigDLSettings, x: Value) -> Value:
    """A 0 copies the input's size at the same place in `size`, even where a batch axis goes before."""
    sizes = layer.integers("size", least=SMALLEST)
    shape = [size or x.shape[expect.axis(layer.b, x, axis)] for axis, size in enumerate(sizes)]
    return _viewed(layer, x, [*x.shape[:1], *shape] if layer.flag("batchMode") else shape)


def _squeeze(layer: BigDLSettings, x: Value) -> Value:
    dimensions = layer.integers("dims", least=SMALLEST)
    if len(dimensions) != 1 or dimensions[0] < 1:
        raise layer.bad_setting("dims")
    expect.rank_from(layer.b, x, 2)
    return layer.walk.memory.reshaped(x, layout.squeeze(layer.b, x, dimensions[0] - 1 + layer.flag("batchMode")))


def _unsqueeze(layer: BigDLSettings, x: Value) -> Value:
    places, sample_rank = layer.integers("pos", least=SMALLEST), layer.integer("numInputDims")
    if len(places) != 1 or places[0] < 1:
        raise layer.bad_setting("pos")
    expect.rank_from(layer.b, x, sample_rank)
    leading = x.rank - sample_rank if sample_rank > 0 else 0
    return layer.walk.memory.reshaped(x, layout.unsqueeze(layer.b, x, leading + places[0] - 1))


def _transpose(layer: BigDLSettings, x: Value) -> Value:
    pairs = layer.get("permutations")
    for pair in pairs if isinstance(pairs, list) else [None]:
        match pair:
            case [int(first), int(second)] if min(first, second) > 0:
                x = layout.swap_axes(layer.b, x, first - 1, second - 1)
            case _:
                raise layer.bad_setting("permutations")
    return x


def _select(layer: BigDLSettings, x: Value) -> Value:
    index = layer.integer("index")
    if index == 0:
        raise layer.bad_setting("index")
    expect.rank_from(layer.b, x, 2)
    return layout.select(layer.b, x, layer.axis("dimension", x), index if index < 0 else index - 1)


def _narrow(layer: BigDLSettings, x: Value) -> Value:
    axis, start, length = layer.axis("dimension", x), layer.integer("offset") - 1, layer.integer("length")
    if start < 0 or length == 0:
        raise layer.bad_setting("offset" if start < 0 else "length")
    if length < 0:
        return layout.crop(layer.b, x, axis, start, -length - 1)
    return layout.narrow(layer.b, x, axis, start, length)


def _padding(layer: BigDLSettings, x: Value) -> Value:
    layer.only("nIndex", 1)
    if layer.integer("dim") < 1:
        raise layer.bad_setting("dim")
    axis = layer.integer("dim") - (x.rank == layer.integer("nInputDim"))
    return pad.at_one_end(layer.b, x, axis, layer.integer("pad"), layer.number("value"))


def _zero_padding(layer: BigDLSettings, x: Value) -> Value:
    expect.rank(layer.b, x, 4, 3)
    top, bottom, left, right = (layer.integer(f"pad{side}") for side in ("Top", "Bottom", "Left", "Right"))
    return pad.pad(layer.b, x, [(top, bottom), (left, right)])


def _upsampling(layer: BigDLSettings, x: Value) -> Value:
    factors = _sizes(layer, x, "size")
    expect.rank(layer.b, x, 4)
    if len(factors) != 2:
        raise layer.bad_setting("size")
    return layer.on_maps(x, 2, lambda maps: resize.resize_by(layer.b, maps, factors, "nearest"))


def _sum(layer: BigDLSettings, x: Value) -> Value:
    if layer.integer("dimension") < 0 < layer.integer("nInputDims"):  # BigDL would count the batch twice
        raise layer.bad_setting("dimension")
    expect.rank_from(layer.b, x, 2)
    op: arithmetic.Reduction = "Mean" if layer.module.type == "Mean" or layer.flag("sizeAverage") else "Sum"
    return arithmetic.reduce(
        layer.b, op, x, [layer.axis("dimension", x, "nInputDims")], keep=not layer.flag("squeeze", True)
    )


def _extreme(op: arithmetic.Reduction) -> Rule:
    def lower(layer: BigDLSettings, x: Value) -> Value:
        expect.rank_from(layer.b, x, 2)
        return arithmetic.reduce(layer.b, op, x, [layer.axis("dim", x, "numInputDims")])

    return lower


LAYERS: dict[str, Rule] = {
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
