"""Convolutions and poolings. A stored kernel is [*window, in, out], and a transposed one [*window, out, in]."""

from functools import partial

from nnconvert._frontends.keras.activations import activate
from nnconvert._frontends.keras.settings import KerasSettings, Rule
from nnconvert._layers import adaptive, channels_last, conv, expect, layout, masked_steps, pool
from nnconvert._layers.arithmetic import divide, reduce
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis
from nnconvert._model.tensor import Shape, Tensor


def kernel_order(rank: int) -> Shape:
    """The order of a kernel's axes that torch.nn and ONNX want."""
    return (rank - 1, rank - 2, *range(rank - 2))


def window_axes(layer: KerasSettings, count: int, size: str = "kernel_size") -> list[Axis]:
    if layer.module.attributes["backend"] in ("theano", "cntk"):
        raise layer.b.unsupported("it was saved with Theano or CNTK, whose windows differ from TensorFlow's")
    kernels, dilations = layer.integers(size, count), layer.integers("dilation_rate", count, 1)
    strides = layer.integers("strides", count, kernels if size == "pool_size" else 1)
    axes = list(map(Axis, kernels, strides, dilations))
    padding = layer.choice("padding", ("valid", "same", "causal") if count == 1 else ("valid", "same"), "valid")
    if padding == "causal":
        return [axis._replace(padding=(axis.span - 1, 0)) for axis in axes]
    return [axis._replace(padding="same") for axis in axes] if padding == "same" else axes


def stored_kernel(layer: KerasSettings, role: str, axes: list[Axis], last_two: tuple[int | None, int | None]) -> Tensor:
    """`last_two` are its last sizes, where the config states them."""
    kernel = layer.weight(role)
    stored = (0, 0, *kernel.shape)[-2:]
    shape = (*(axis.kernel for axis in axes), *(size or found for size, found in zip(last_two, stored, strict=True)))
    return layer.weight(role, shape)


def convolve(
    layer: KerasSettings, x: Value, kernel: Tensor, bias: Tensor | None, axes: list[Axis], groups: int = 1
) -> Value:
    return conv.convolve(
        layer.b, x, kernel.permute(kernel_order(len(axes) + 2)), bias, axes, "tensorflow", groups=groups
    )


def _conv(count: int, layer: KerasSettings, x: Value) -> Value:
    axes, filters, groups = window_axes(layer, count), layer.count("filters"), layer.count("groups", 1)
    kernel = stored_kernel(layer, "kernel", axes, (None, filters))
    return activate(
        layer, layer.on_maps(x, count, lambda x: convolve(layer, x, kernel, layer.bias(filters), axes, groups))
    )


def _depthwise(count: int, is_separable: bool, layer: KerasSettings, x: Value) -> Value:
    layer.only("groups", 1)
    axes = window_axes(layer, count)
    kernel = stored_kernel(layer, "depthwise_kernel", axes, (None, layer.count("depth_multiplier", 1)))
    *window, channels, multiplier = kernel.shape
    grouped = kernel.reshape((*window, 1, channels * multiplier))

    def apply(x: Value) -> Value:
        if not is_separable:
            return convolve(layer, x, grouped, layer.bias(channels * multiplier), axes, channels)
        points, filters = [Axis(1)] * count, layer.count("filters")
        pointwise = stored_kernel(layer, "pointwise_kernel", points, (channels * multiplier, filters))
        spread = convolve(layer, x, grouped, None, axes, channels)
        shown, y = layer.b.window, convolve(layer, spread, pointwise, layer.bias(filters), points)
        layer.b.window = shown
        return y

    return activate(layer, layer.on_maps(x, count, apply))


def _transposed(count: int, layer: KerasSettings, x: Value) -> Value:
    layer.only("groups", 1)
    stated, filters = window_axes(layer, count), layer.count("filters")
    extra = layer.integers("output_padding", count, least=0) if layer.has("output_padding") else [None] * count
    axes = list(map(_cropping, stated, extra))
    kernel = stored_kernel(layer, "kernel", axes, (filters, None)).permute(kernel_order(count + 2))
    bias = layer.bias(filters)
    return activate(layer, layer.on_maps(x, count, lambda x: conv.convolve_transposed(layer.b, x, kernel, bias, axes)))


def _cropping(axis: Axis, output_padding: int | None) -> Axis:
    """The axis with the cells that Keras crops from the full output, or adds to its end, spelt out."""
    if axis.padding != "same":
        cropped = min(axis.span - axis.stride, 0) if output_padding is None else -output_padding
    else:
        cropped = axis.span - (axis.stride if output_padding is None else axis.span % 2 + output_padding)
    before = max(cropped, 0) // 2
    return axis._replace(padding=(before, max(cropped - before, 0)), output_padding=max(-cropped, 0))


def _pooling(count: int, is_maximum: bool, layer: KerasSettings, x: Value) -> Value:
    b, axes = layer.b, window_axes(layer, count, "pool_size")
    if is_maximum:
        return layer.on_maps(x, count, lambda x: pool.max_pool(b, x, axes, "tensorflow"))
    return layer.on_maps(x, count, lambda x: pool.average_pool(b, x, axes, "tensorflow", count_padding=False))


def _adaptive(count: int, is_maximum: bool, layer: KerasSettings, x: Value) -> Value:
    sizes = layer.integers("output_size", count)
    return layer.on_maps(x, count, lambda x: adaptive.adaptive_pool(layer.b, x, sizes, maximum=is_maximum))


def _global(count: int, is_maximum: bool, layer: KerasSettings, x: Value) -> Value:
    b, keep = layer.b, layer.flag("keepdims")
    expect.rank(b, x, count + 2)
    axes = range(1, count + 1) if layer.is_channels_last else range(2, count + 2)
    if x.mask and count == 1 and not is_maximum:
        mask = layout.unsqueeze(b, x.mask, 3 - axes[0])
        sums = reduce(b, "Sum", masked_steps.blend(b, mask, x, 0), axes, keep)
        return divide(b, sums, reduce(b, "Sum", mask, axes, keep))
    if layer.is_channels_last and not x.channels_first:
        return reduce(b, "Max" if is_maximum else "Mean", x, axes, keep)
    pooled = pool.global_pool(b, channels_last.first(b, x) if layer.is_channels_last else x, count, maximum=is_maximum)
    if not keep:
        return layout.flatten(b, pooled, 1)
    return channels_last.last(b, pooled) if layer.is_channels_last else pooled


LAYERS: dict[str, Rule] = {}
for _count in (1, 2, 3):
    LAYERS[f"Conv{_count}D"] = partial(_conv, _count)
    LAYERS[f"Conv{_count}DTranspose"] = partial(_transposed, _count)
    for _kind in ("Max", "Average"):
        for _prefix, _rule in (("", _pooling), ("Global", _global), ("Adaptive", _adaptive)):
            LAYERS[f"{_prefix}{_kind}Pooling{_count}D"] = partial(_rule, _count, _kind == "Max")
for _count in (1, 2):
    LAYERS[f"DepthwiseConv{_count}D"] = partial(_depthwise, _count, False)
    LAYERS[f"SeparableConv{_count}D"] = partial(_depthwise, _count, True)
