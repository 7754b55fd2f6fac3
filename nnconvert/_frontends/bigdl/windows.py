"""Convolutions and poolings. BigDL keeps one setting for each axis: kW is a kernel size, and dW a stride."""

import math

from nnconvert._frontends.bigdl.settings import BigDLSettings, Rule
from nnconvert._frontends.kernels import standard_kernel
from nnconvert._layers import arithmetic, conv, expect, layout, pool
from nnconvert._layers.size import samples
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis
from nnconvert._model.tensor import Tensor

_SAME = -1


def _axes(layer: BigDLSettings, letters: str | None = None) -> list[Axis]:
    letters = letters or ("THW" if layer.module.type.startswith("Volumetric") else "HW")
    pads = [layer.integer(f"pad{letter}") for letter in letters]
    axes = []
    for letter, pad in zip(letters, pads, strict=True):
        kernel, stride = layer.integer(f"k{letter}"), layer.integer(f"d{letter}")
        dilation, extra = layer.integer(f"dilation{letter}", 1), layer.integer(f"adj{letter}", 0)
        axes.append(Axis(kernel, stride, dilation, "same" if set(pads) == {_SAME} else (pad, pad), extra))
    return axes


def _axes_without_same(layer: BigDLSettings, letters: str | None = None) -> list[Axis]:
    axes = _axes(layer, letters)
    if axes[0].padding == "same":
        raise layer.bad_setting("padW")
    return axes


def _ungrouped(layer: BigDLSettings, axes: list[Axis]) -> Tensor:
    """The weight has an axis for the groups, even for one group."""
    weight = layer.tensor("weight")
    if len(weight.shape) != len(axes) + 3 or weight.shape[0] != layer.integer("nGroup"):
        raise layer.b.unsupported("its weight does not start with one block for each group")
    return standard_kernel(layer.module, weight)


def _convolution(layer: BigDLSettings, x: Value) -> Value:
    axes = _axes(layer)
    if layer.integer("dW") == 1 and layer.integer("padW") >= layer.integer("kW"):
        raise layer.b.unsupported("its padding is as wide as its kernel, where BigDL blanks the wrong columns")
    weight = _ungrouped(layer, axes)
    if layer.is_channels_last:
        layer.only("nGroup", 1)
    bias, groups = layer.bias(), layer.integer("nGroup")
    return layer.on_maps(x, 2, lambda maps: conv.convolve(layer.b, maps, weight, bias, axes, "bigdl", groups=groups))


def _plain_convolution(layer: BigDLSettings, x: Value) -> Value:
    """The dilated and the memory-sharing convolution know no SAME, and never drop a last window."""
    axes, groups = _axes_without_same(layer), layer.integer("nGroup", 1)
    weight = _ungrouped(layer, axes) if layer.module.type == "SpatialShareConvolution" else layer.tensor("weight")
    bias = layer.bias()
    return layer.on_maps(x, 2, lambda maps: conv.convolve(layer.b, maps, weight, bias, axes, "torch", groups=groups))


def _volumetric_convolution(layer: BigDLSettings, x: Value) -> Value:
    weight, bias, axes = layer.tensor("weight"), layer.bias(), _axes(layer)
    return layer.on_maps(x, 3, lambda maps: conv.convolve(layer.b, maps, weight, bias, axes, "bigdl"))


def _transposed(layer: BigDLSettings, x: Value, weight: Tensor, axes: list[Axis]) -> Value:
    return conv.convolve_transposed(layer.b, x, weight, layer.bias(), axes, "bigdl", groups=layer.integer("nGroup"))


def _full_convolution(layer: BigDLSettings, x: Value) -> Value:
    axes = _axes_without_same(layer)
    return layer.on_maps(x, 2, lambda maps: _transposed(layer, maps, _ungrouped(layer, axes), axes))


def _volumetric_full_convolution(layer: BigDLSettings, x: Value) -> Value:
    """It reads and writes each H x W plane as if it were W x H: reshaped, not transposed."""
    axes = _axes_without_same(layer, "TWH")
    weight = _ungrouped(layer, axes)
    weight = weight.reshape((*weight.shape[:3], *weight.shape[:2:-1]))

    def misread(x: Value) -> Value:
        return layout.reshape(layer.b, x, (*x.shape[:3], *x.shape[:2:-1]))

    return layer.on_maps(x, 3, lambda maps: misread(_transposed(layer, misread(maps), weight, axes)))


def _pooling_axes(layer: BigDLSettings) -> list[Axis]:
    return _axes(layer) if layer.module.type.startswith("Spatial") else _axes_without_same(layer)


def _max_pool(layer: BigDLSettings, x: Value) -> Value:
    axes, ceil = _pooling_axes(layer), layer.flag("ceilMode")
    return layer.on_maps(x, len(axes), lambda maps: pool.max_pool(layer.b, maps, axes, "bigdl", ceil=ceil))


def _average_pool(layer: BigDLSettings, x: Value) -> Value:
    if layer.flag("globalPooling", False):
        return layer.on_maps(x, 2, lambda maps: _global_pool(layer, maps))
    axes = _pooling_axes(layer)
    return layer.on_maps(x, len(axes), lambda maps: _window_averages(layer, maps, axes))


def _window_averages(layer: BigDLSettings, x: Value, axes: list[Axis]) -> Value:
    """Without `divide` it multiplies by the kernel's area again, which is a sum only for whole windows."""
    ceil, count_padding = layer.flag("ceilMode"), layer.flag("countIncludePad")
    y = pool.average_pool(layer.b, x, axes, "bigdl", ceil=ceil, count_padding=count_padding)
    for axis, size, count in zip(axes, samples(x.shape[2:]), samples(y.shape[2:]), strict=True):
        if (count - 1) * axis.stride >= size + axis.stated_pads[0]:
            raise layer.b.unsupported("at this input size its last window is empty, and has no average")
    return arithmetic.multiply(layer.b, y, 1 if layer.flag("divide", True) else math.prod(axis.kernel for axis in axes))


def _global_pool(layer: BigDLSettings, x: Value) -> Value:
    """The stored kernel is ignored; the stored padding would not be."""
    layer.only("padH", 0)
    layer.only("padW", 0)
    if layer.flag("divide"):
        return pool.global_pool(layer.b, x, 2)
    return arithmetic.reduce(layer.b, "Sum", x, [2, 3], keep=True)


def _over_time(layer: BigDLSettings, x: Value) -> Value:
    """A window slid over [batch, frames, features]. A convolution's weight is [out, frames * features]."""
    kernel = layer.integer("kW")
    axes = [Axis(kernel, kernel if layer.integer("dW") == -1 else layer.integer("dW"))]

    def lower(x: Value) -> Value:
        if layer.module.type == "TemporalMaxPooling":
            return pool.max_pool(layer.b, x, axes, "bigdl")
        weight = layer.tensor("weight")
        outputs, inputs = layer.integer("outputFrameSize"), layer.integer("inputFrameSize")
        expect.weight_shape(layer.b, weight, "weight", (outputs, kernel * inputs))
        return conv.convolve(layer.b, x, standard_kernel(layer.module, weight), layer.bias(), axes)

    return layout.batched(layer.b, x, 3, lambda batch: layout.channels_last(layer.b, batch, lower))


LAYERS: dict[str, Rule] = {
    "SpatialConvolution": _convolution,
    "SpatialShareConvolution": _plain_convolution,
    "SpatialDilatedConvolution": _plain_convolution,
    "SpatialFullConvolution": _full_convolution,
    "VolumetricConvolution": _volumetric_convolution,
    "VolumetricFullConvolution": _volumetric_full_convolution,
    "TemporalConvolution": _over_time,
    "TemporalMaxPooling": _over_time,
    "SpatialMaxPooling": _max_pool,
    "VolumetricMaxPooling": _max_pool,
    "SpatialAveragePooling": _average_pool,
    "VolumetricAveragePooling": _average_pool,
}
