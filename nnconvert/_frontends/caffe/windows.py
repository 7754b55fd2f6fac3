"""Layers that slide a window, or resample."""

from collections.abc import Sequence

from nnconvert._frontends.caffe.settings import CaffeSettings, Rule
from nnconvert._layers import conv, expect, layout, norm, pool, resize, sliding
from nnconvert._layers.arithmetic import add, multiply, power
from nnconvert._layers.size import Dim
from nnconvert._layers.value import Data, Value
from nnconvert._layers.window import Axis, Convention

_MOST_PYRAMID_LEVELS = 16


def convolution(layer: CaffeSettings, bottoms: Sequence[Value]) -> Data:
    """A Convolution or a Deconvolution. Each bottom gives a top, with the same weights."""
    layer.only("axis", 1)
    b, weight, groups = layer.b, layer.blob("weight"), layer.count("group", 1)
    is_transposed = layer.module.type == "Deconvolution"
    if not 3 <= len(weight.shape) <= 5:
        raise b.unsupported("its weight has no kernel of 1, 2 or 3 axes")
    if (outputs := weight.shape[1] * groups if is_transposed else weight.shape[0]) != layer.count("num_output"):
        raise b.unsupported(f"its weight has {outputs:,} outputs, where its num_output is {layer.get('num_output')}")
    axes, bias = _axes(layer, len(weight.shape) - 2), layer.bias()
    if is_transposed:
        return tuple(conv.convolve_transposed(b, x, weight, bias, axes, "caffe", groups=groups) for x in bottoms)
    return tuple(conv.convolve(b, x, weight, bias, axes, "caffe", groups=groups) for x in bottoms)


def _axes(layer: CaffeSettings, count: int) -> list[Axis]:
    kernel, stride = layer.per_axis("kernel_size", count, None), layer.per_axis("stride", count, 1)
    pads = [(pad, pad) for pad in layer.per_axis("pad", count, 0, least=0)]
    return list(map(Axis, kernel, stride, layer.integers("dilation", count, 1), pads))


def _pooling(layer: CaffeSettings, x: Value) -> Value:
    if layer.flag("global_pooling"):
        return pool.global_pool(layer.b, x, 2, maximum=_is_max(layer))
    rounds_up = layer.choice("round_mode", ("CEIL", "FLOOR"), "CEIL") == "CEIL" and layer.flag("ceil_mode", True)
    return _pooled(layer, x, _axes(layer, 2), "caffe" if rounds_up else "onnx")


def _is_max(layer: CaffeSettings) -> bool:
    return layer.choice("pool", ("MAX", "AVE"), "MAX") == "MAX"


def _pooled(layer: CaffeSettings, x: Value, axes: Sequence[Axis], convention: Convention) -> Value:
    if _is_max(layer):
        return pool.max_pool(layer.b, x, axes, convention)
    return pool.average_pool(layer.b, x, axes, convention)


def _pyramid_pooling(layer: CaffeSettings, x: Value) -> Value:
    """Level n has 2**n bins on each axis. The kernels follow from the input's size, which that fixes."""
    b, height = layer.b, layer.count("pyramid_height")
    if height > _MOST_PYRAMID_LEVELS:
        raise layer.bad_setting("pyramid_height")
    whole = pool.global_pool(b, x, 2, maximum=_is_max(layer))
    if height == 1:
        return whole
    levels = [whole]
    for bins in (1 << level for level in range(1, height)):
        for axis in (2, 3):
            expect.at_least(b, x, axis, bins)
        levels.append(_pooled(layer, x, [_binning(size, bins) for size in b.pin(*x.shape[2:])], "caffe"))
    return layout.concat(b, [layout.flatten(b, level, 1) for level in levels], 1)


def _binning(size: int, bins: int) -> Axis:
    kernel = -(-size // bins)
    pad = (kernel * bins - size + 1) // 2
    return Axis(kernel, kernel, padding=(pad, pad))


def _lrn(layer: CaffeSettings, x: Value) -> Value:
    b, size, alpha, beta = layer.b, layer.count("local_size", 5), layer.number("alpha", 1), layer.number("beta", 0.75)
    if size % 2 == 0:
        raise layer.bad_setting("local_size")
    expect.rank(b, x, 4)
    if layer.choice("norm_region", ("ACROSS_CHANNELS", "WITHIN_CHANNEL"), "ACROSS_CHANNELS") == "ACROSS_CHANNELS":
        return norm.local_response_norm(b, x, size, alpha, beta, layer.number("k", 1))
    means = pool.average_pool(b, multiply(b, x, x), [Axis(size, padding=(size // 2, size // 2))] * 2, "caffe")
    return multiply(b, x, power(b, add(b, multiply(b, means, alpha), 1), -beta))  # here Caffe ignores k


def _interp(layer: CaffeSettings, x: Value) -> Value:
    """The bilinear resampling of the DeepLab and PSPNet forks."""
    layer.only("pad_beg", 0)
    layer.only("pad_end", 0)
    sizes: Sequence[Dim] = sliding.spatial_sizes(layer.b, x, 2)
    if layer.has("shrink_factor") or layer.has("zoom_factor"):
        layer.only("height", None)
        shrink, zoom = layer.count("shrink_factor", 1), layer.count("zoom_factor", 1)
        sizes = [(size - 1) // shrink * zoom + 1 for size in sizes]
    else:
        sizes = layer.count("height"), layer.count("width")
    return resize.resize_to(layer.b, x, sizes, "linear", align_corners=True)


RULES: dict[str, Rule] = {"Pooling": _pooling, "SPP": _pyramid_pooling, "LRN": _lrn, "Interp": _interp}
