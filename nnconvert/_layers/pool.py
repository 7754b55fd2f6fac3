"""Pooling over a batch with its channels first. ONNX's ceil_mode is never used: runtimes disagree on it."""

import math
from collections.abc import Sequence

from nnconvert._layers import arithmetic, expect, layout, sliding
from nnconvert._layers.builder import Builder
from nnconvert._layers.pad import grow
from nnconvert._layers.size import Dim, Dims, product, samples
from nnconvert._layers.sliding import Fit
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis, Convention, Slide
from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.graph import Window

# What Torch7 and BigDL give for a window that lies wholly past the input. PyTorch gives minus infinity.
_LOWEST_FLOAT32 = -3.4028234663852886e38


def max_pool(
    b: Builder, x: Value, axes: Sequence[Axis], convention: Convention = "torch", *, ceil: bool = False
) -> Value:
    slide = Slide("maxpool", tuple(axes), ceil)
    fit = sliding.fit(b, x, slide, convention)
    x, pads = sliding.padded(b, x, fit.pads, _lowest(convention), [axis.kernel for axis in axes])
    return b.emit("MaxPool", x, shape=(*x.shape[:2], *fit.output), pads=pads, **sliding.attributes(slide))


def max_pool_with_indices(
    b: Builder, x: Value, axes: Sequence[Axis], convention: Convention = "torch", *, ceil: bool = False
) -> tuple[Value, Value]:
    """The maxima, and where each maximum was, counted from 0 within its own channel's flattened map."""
    slide = Slide("maxpool", tuple(axes), ceil)
    fit = sliding.fit(b, x, slide, convention)
    grown, pads = sliding.padded(b, x, fit.pads, _lowest(convention), [axis.kernel for axis in axes])
    shape = (*x.shape[:2], *fit.output)
    results = [(FLOAT32, shape), (INT64, shape)]
    y, flat = b.emit_several("MaxPool", grown, results=results, pads=pads, **sliding.attributes(slide))
    if grown is x:
        return y, b.emit("Mod", flat, b.sizes([product(x.shape[2:])]), dtype=INT64)
    places = layout.reshape(b, arithmetic.positions(b, product(x.shape[2:])), x.shape[2:])
    margins = b.sizes([sides[end] for end in (0, 1) for sides in fit.pads])
    places = layout.flatten(b, b.emit("Pad", places, margins, shape=grown.shape[2:]), 0)
    return y, b.emit("Gather", places, b.emit("Mod", flat, b.sizes(places.shape), dtype=INT64), shape=shape)


def max_unpool(b: Builder, x: Value, indices: Value, sizes: Sequence[Dim]) -> Value:
    """Puts each value where `max_pool_with_indices` found it, in maps of `sizes` that are otherwise zero."""
    expect.same_shape(b, x, indices.shape)
    zeros = arithmetic.filled(b, (*x.shape[:2], product(sizes)), 0)
    maps = b.emit("ScatterElements", zeros, layout.flatten(b, indices, 2), layout.flatten(b, x, 2), axis=2)
    return layout.reshape(b, maps, (*x.shape[:2], *sizes))


def average_pool(
    b: Builder,
    x: Value,
    axes: Sequence[Axis],
    convention: Convention = "torch",
    *,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: float | None = None,
) -> Value:
    """The overhang of ceil mode is never counted. A `divisor` replaces the count, so 1 gives sums."""
    slide = Slide("avgpool", tuple(axes), ceil)
    if any(axis.dilation != 1 for axis in axes):
        raise b.unsupported("an average pooling cannot be dilated")
    fit = sliding.fit(b, x, slide, convention)
    if divisor is not None:
        area = math.prod(axis.kernel for axis in axes)
        return arithmetic.multiply(b, _mean_of_whole_windows(b, x, slide, fit), area / divisor)
    if count_padding and fit.pads == fit.stated:
        return _mean_of_whole_windows(b, x, slide, fit)
    if count_padding:
        x, fit = _with_stated_pads(b, x, fit)
    grown, pads = sliding.padded(b, x, fit.pads, 0, [axis.kernel for axis in axes])
    if grown is x:
        return _average(b, x, slide, fit.output, pads, count_padding=False)
    share = _mean_of_whole_windows(b, arithmetic.filled(b, (1, 1, *x.shape[2:]), 1), slide, fit)
    return arithmetic.divide(b, _average(b, grown, slide, fit.output, pads, count_padding=True), share)


def global_pool(b: Builder, x: Value, count: int, *, maximum: bool = False) -> Value:
    """The mean or the maximum over all `count` spatial axes, which stay with size 1."""
    sizes = samples(sliding.spatial_sizes(b, x, count))
    b.window = Window(sizes, sizes, (1,) * count, ((0, 0),) * count)
    return b.emit("GlobalMaxPool" if maximum else "GlobalAveragePool", x, shape=(*x.shape[:2], *[1] * count))


def _mean_of_whole_windows(b: Builder, x: Value, slide: Slide, fit: Fit) -> Value:
    x, pads = sliding.padded(b, x, fit.pads, 0, [axis.kernel for axis in slide.axes])
    return _average(b, x, slide, fit.output, pads, count_padding=True)


def _average(b: Builder, x: Value, slide: Slide, output: Dims, pads: list[int], count_padding: bool) -> Value:
    options = {"pads": pads, "count_include_pad": int(count_padding), **sliding.attributes(slide)}
    return b.emit("AveragePool", x, shape=(*x.shape[:2], *output), **options)


def _with_stated_pads(b: Builder, x: Value, fit: Fit) -> tuple[Value, Fit]:
    """Makes the padding that counts a part of the input, which leaves only the overhang as pads."""
    ends = [(b.pin(stated[1])[0], b.pin(pads[1])[0]) for stated, pads in zip(fit.stated, fit.pads, strict=True)]
    counted = [(before, min(end)) for (before, _), end in zip(fit.stated, ends, strict=True)]
    overhang = tuple((0, max(needed - stated, 0)) for stated, needed in ends)
    return grow(b, x, counted), fit._replace(pads=overhang)


def _lowest(convention: Convention) -> float:
    return -math.inf if convention == "torch" else _LOWEST_FLOAT32
