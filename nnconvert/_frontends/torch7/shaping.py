"""Layers that reshape, cut, pad, resample or reduce a tensor. Those in VIEWS pass on the memory of their input."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nnconvert._frontends.torch7.settings import Rule, Torch7Settings, is_integer
from nnconvert._layers import adaptive, arithmetic, expect, layout, pad, patches, resize
from nnconvert._layers.arithmetic import Reduction
from nnconvert._layers.errors import label
from nnconvert._layers.size import Dim, known, product, sample
from nnconvert._layers.value import Value


def _adaptive_pooling(layer: Torch7Settings, x: Value, maximum: bool) -> Value:
    return adaptive.adaptive_pool(layer.b, x, (layer.count("H"), layer.count("W")), maximum=maximum)


def _nearest(layer: Torch7Settings, x: Value) -> Value:
    return resize.resize_by(layer.b, x, [layer.count("scale_factor")] * 2, "nearest")


def _bilinear(layer: Torch7Settings, x: Value) -> Value:
    if layer.has("scale_factor"):
        return resize.resize_by(layer.b, x, [layer.count("scale_factor")] * 2, "linear", align_corners=True)
    return resize.resize_to(layer.b, x, (layer.count("oheight"), layer.count("owidth")), "linear", align_corners=True)


def _on_images(rule: Rule, layer: Torch7Settings, x: Value) -> Value:
    return layout.batched(layer.b, x, 4, partial(rule, layer))


_ON_IMAGES: dict[str, Rule] = {
    "nn.SpatialAdaptiveMaxPooling": partial(_adaptive_pooling, maximum=True),
    "nn.SpatialAdaptiveAveragePooling": partial(_adaptive_pooling, maximum=False),
    "nn.SpatialUpSamplingNearest": _nearest,
    "nn.SpatialUpSamplingBilinear": _bilinear,
    "nn.PixelShuffle": lambda layer, x: patches.pixel_shuffle(layer.b, x, layer.count("upscaleFactor")),
}


def _viewed(layer: Torch7Settings, x: Value, shape: Sequence[Dim]) -> Value:
    y = layer.walk.memory.reshaped(x, layout.reshape(layer.b, x, shape))
    if x in layer.walk.strided:
        layer.walk.strided.add(y)
    return y


def _contiguous(layer: Torch7Settings, x: Value) -> Value:
    return replace(x) if x in layer.walk.strided else x


def _view(layer: Torch7Settings, x: Value) -> Value:
    """The elements left over become a first axis; one of size 1 only if `numInputDims` shows it to be a batch."""
    size, leading = layer.sizes("size"), x.shape[: layer.leading_axes(x)]
    if -1 in size:
        return _viewed(layer, x, (product(leading), *size) if leading else size)
    elements, viewed = math.prod(size), sample(product(x.shape[len(leading) :]))
    if not leading and viewed == elements:
        _note_dropped_batch(layer, x)
        return _viewed(layer, x, size)
    batch = leading or (x.shape[:1] if x.rank > 1 else ())
    one_sample = product(x.shape[len(batch) :])
    if sample(one_sample) != elements and viewed % elements == 0:
        return _viewed(layer, x, (-1, *size))
    if not leading:
        _note_kept_batch(layer, x)
    expect.count(layer.b, x, one_sample, elements)
    return _viewed(layer, x, (product(batch), *size))


def _note_dropped_batch(layer: Torch7Settings, x: Value) -> None:
    if x.rank > 1 and known(x.shape[0]) is None and sample(x.shape[0]) == 1 and not layer.has("numInputDims"):
        layer.b.notes.append(
            f"{label(*layer.b.place)} drops a batch of 1, as in Torch7. A batch of 2 or more stays dynamic."
        )


def _note_kept_batch(layer: Torch7Settings, x: Value) -> None:
    if known(x.shape[0]) is None:
        layer.b.notes.append(
            f"{label(*layer.b.place)} keeps the batch axis even for a batch of 1, where Torch7 drops it."
        )


def _reshape(layer: Torch7Settings, x: Value) -> Value:
    size = layer.sizes("size")
    is_one_sample = sample(product(x.shape)) == math.prod(size) and sample(x.shape[0]) != 1
    is_batch = layer.flag("batchMode", default=not is_one_sample)
    return _viewed(layer, _contiguous(layer, x), (x.shape[0], *size) if is_batch else size)


def _squeeze(layer: Torch7Settings, x: Value) -> Value:
    """An axis that is not 1 long stays. Whether one goes depends on its size, so that size gets fixed."""
    if layer.has("dim"):
        axes = [layer.axis("dim", x, "numInputDims")]
    elif layer.has("numInputDims") and x.rank == layer.count("numInputDims") + 1:
        axes = list(range(1, x.rank))
    else:
        is_batch = sample(x.shape[0]) > 1
        (_note_kept_batch if is_batch else _note_dropped_batch)(layer, x)
        axes = list(range(is_batch, x.rank))
    layer.b.pin(*(x.shape[axis] for axis in axes))
    return _viewed(layer, x, [dim for axis, dim in enumerate(x.shape) if axis not in axes or sample(dim) != 1] or [1])


def _unsqueeze(layer: Torch7Settings, x: Value) -> Value:
    axis = layer.count("pos") - 1 + layer.leading_axes(x)
    expect.rank_from(layer.b, x, axis)
    return _viewed(layer, x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _replicate(layer: Torch7Settings, x: Value) -> Value:
    axis = layer.count("dim", 1) - 1 + (layer.has("ndim") and x.rank > layer.count("ndim"))
    y = layer.walk.memory.view(x, lambda whole: layout.repeat(layer.b, whole, axis, layer.count("nfeatures")))
    layer.walk.strided.add(y)
    return y


def _transpose(layer: Torch7Settings, x: Value) -> Value:
    """`permutations` are swaps, made one after another."""
    order, leading = list(range(x.rank)), layer.leading_axes(x)
    for pair in layer.list_of("permutations", "pair", _is_pair_of_axes):
        first, second = (expect.axis(layer.b, x, leading + axis - 1) for axis in pair)
        order[first], order[second] = order[second], order[first]
    return layout.transpose(layer.b, x, order)


def _is_pair_of_axes(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(is_integer(axis) and axis > 0 for axis in pair)


def _narrow(layer: Torch7Settings, x: Value) -> Value:
    """A length of -1 reaches the last element."""
    axis, start, length = layer.axis("dimension", x), layer.count("index") - 1, layer.integer("length")
    return (
        layout.crop(layer.b, x, axis, start, -length - 1)
        if length < 0
        else layout.narrow(layer.b, x, axis, start, length)
    )


def _select(layer: Torch7Settings, x: Value) -> Value:
    expect.rank_from(layer.b, x, 2)
    return layout.select(layer.b, x, layer.axis("dimension", x), layer.index("index"))


def _reduction(op: Reduction, layer: Torch7Settings, x: Value) -> Value:
    """Torch7 has no tensor without axes."""
    keep = x.rank == 1 or not layer.flag("squeeze", default=True)
    return arithmetic.reduce(
        layer.b, "Mean" if layer.flag("sizeAverage") else op, x, [layer.axis("dimension", x)], keep
    )


def _padding(layer: Torch7Settings, x: Value) -> Value:
    if layer.count("index", 1) != 1:
        raise layer.b.unsupported("it pads inside an axis (its index is not 1)")
    axis = layer.count("dim") - 1 + (layer.has("nInputDim") and x.rank != layer.count("nInputDim"))
    return pad.at_one_end(layer.b, x, axis, layer.integer("pad"), layer.number("value", 0))


def _spatial_padding(mode: pad.Mode, layer: Torch7Settings, x: Value) -> Value:
    expect.rank(layer.b, x, 4, 3)
    margins = [(layer.integer("pad_t"), layer.integer("pad_b")), (layer.integer("pad_l"), layer.integer("pad_r"))]
    return pad.pad(layer.b, x, margins, mode)


def _shave(layer: Torch7Settings, x: Value) -> Value:
    expect.rank(layer.b, x, 4)
    return pad.pad(layer.b, x, [(-layer.integer("size"), -layer.integer("size"))] * 2)


VIEWS: dict[str, Rule] = {
    "nn.View": _view,
    "nn.Reshape": _reshape,
    "nn.Squeeze": _squeeze,
    "nn.Unsqueeze": _unsqueeze,
    "nn.Replicate": _replicate,
    "nn.Contiguous": _contiguous,
    "nn.TotalVariation": lambda layer, x: x,
}
LAYERS: dict[str, Rule] = {
    **{name: partial(_on_images, rule) for name, rule in _ON_IMAGES.items()},
    "nn.Transpose": _transpose,
    "nn.Narrow": _narrow,
    "nn.Select": _select,
    "nn.Sum": partial(_reduction, "Sum"),
    "nn.Mean": partial(_reduction, "Mean"),
    "nn.Max": partial(_reduction, "Max"),
    "nn.Min": partial(_reduction, "Min"),
    "nn.Padding": _padding,
    "nn.SpatialZeroPadding": partial(_spatial_padding, "constant"),
    "nn.SpatialReflectionPadding": partial(_spatial_padding, "reflect"),
    "nn.SpatialReplicationPadding": partial(_spatial_padding, "edge"),
    "nn.ShaveImage": _shave,
}
