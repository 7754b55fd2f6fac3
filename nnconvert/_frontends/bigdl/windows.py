"""Convolutions and poolings. BigDL keeps one setting for each axis: kW is a kernel size, and dW a stride."""

import math

from nnconvert._frontends.bigdl.call import Call, Classes
from nnconvert._layers import arithmetic, conv, expect, layout, pool
from nnconvert._layers.size import samples
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis
from nnconvert._model.tensor import Tensor

_SAME = -1


def _axes(c: Call, letters: str | None = None) -> list[Axis]:
    letters = letters or ("THW" if c.module.type.startswith("Volumetric") else "HW")
    pads = [c.integer(f"pad{letter}") for letter in letters]
    return [
        Axis(
            c.integer(f"k{letter}"),
            c.integer(f"d{letter}"),
            c.integer(f"dilation{letter}", 1),
            "same" if set(pads) == {_SAME} else (cells, cells),
            c.integer(f"adj{letter}", 0),
        )
        for letter, cells in zip(letters, pads, strict=True)
    ]


def _axes_without_same(c: Call, letters: str | None = None) -> list[Axis]:
    axes = _axes(c, letters)
    if axes[0].padding == "same":
        raise c.refusal("padW")
    return axes


def _ungrouped(c: Call, axes: list[Axis]) -> Tensor:
    """The weight has an axis for the groups, even for one group."""
    weight = c.tensor("weight")
    if len(weight.shape) != len(axes) + 3 or weight.shape[0] != c.integer("nGroup"):
        raise c.b.unsupported("its weight does not start with one block for each group")
    return weight.reshape((weight.shape[0] * weight.shape[1], *weight.shape[2:]))


def _convolution(c: Call) -> Value:
    axes = _axes(c)
    if c.integer("dW") == 1 and c.integer("padW") >= c.integer("kW"):
        raise c.b.unsupported("its padding is as wide as its kernel, where BigDL blanks the wrong columns")
    weight = _ungrouped(c, axes)
    if c.is_channels_last:
        c.only("nGroup", 1)
        weight = weight.permute((3, 2, 0, 1))
    return c.on_maps(2, lambda x: conv.convolve(c.b, x, weight, c.bias(), axes, "bigdl", groups=c.integer("nGroup")))


def _plain_convolution(c: Call) -> Value:
    """The dilated and the memory-sharing convolution know no SAME, and never drop a last window."""
    axes, groups = _axes_without_same(c), c.integer("nGroup", 1)
    weight = _ungrouped(c, axes) if c.module.type == "SpatialShareConvolution" else c.tensor("weight")
    return c.on_maps(2, lambda x: conv.convolve(c.b, x, weight, c.bias(), axes, "torch", groups=groups))


def _volumetric_convolution(c: Call) -> Value:
    return c.on_maps(3, lambda x: conv.convolve(c.b, x, c.tensor("weight"), c.bias(), _axes(c), "bigdl"))


def _transposed(c: Call, x: Value, weight: Tensor, axes: list[Axis]) -> Value:
    return conv.convolve_transposed(c.b, x, weight, c.bias(), axes, "bigdl", groups=c.integer("nGroup"))


def _full_convolution(c: Call) -> Value:
    axes = _axes_without_same(c)
    return c.on_maps(2, lambda x: _transposed(c, x, _ungrouped(c, axes), axes))


def _volumetric_full_convolution(c: Call) -> Value:
    """It reads and writes each H x W plane as if it were W x H: reshaped, not transposed."""
    axes = _axes_without_same(c, "TWH")
    weight = _ungrouped(c, axes)
    weight = weight.reshape((*weight.shape[:3], *weight.shape[:2:-1]))

    def misread(x: Value) -> Value:
        return layout.reshape(c.b, x, (*x.shape[:3], *x.shape[:2:-1]))

    return c.on_maps(3, lambda x: misread(_transposed(c, misread(x), weight, axes)))


def _pooling_axes(c: Call) -> list[Axis]:
    return _axes(c) if c.module.type.startswith("Spatial") else _axes_without_same(c)


def _max_pool(c: Call) -> Value:
    axes = _pooling_axes(c)
    return c.on_maps(len(axes), lambda x: pool.max_pool(c.b, x, axes, "bigdl", ceil=c.flag("ceilMode")))


def _average_pool(c: Call) -> Value:
    if c.flag("globalPooling", False):
        return c.on_maps(2, lambda x: _global_pool(c, x))
    axes = _pooling_axes(c)
    return c.on_maps(len(axes), lambda x: _window_averages(c, x, axes))


def _window_averages(c: Call, x: Value, axes: list[Axis]) -> Value:
    """Without `divide` it multiplies by the kernel's area again, which is a sum only for whole windows."""
    y = pool.average_pool(c.b, x, axes, "bigdl", ceil=c.flag("ceilMode"), count_padding=c.flag("countIncludePad"))
    for axis, size, count in zip(axes, samples(x.shape[2:]), samples(y.shape[2:]), strict=True):
        if (count - 1) * axis.stride >= size + axis.stated_pads[0]:
            raise c.b.unsupported("at this input size its last window is empty, and has no average")
    return arithmetic.multiply(c.b, y, 1 if c.flag("divide", True) else math.prod(axis.kernel for axis in axes))


def _global_pool(c: Call, x: Value) -> Value:
    """The stored kernel is ignored; the stored padding would not be."""
    c.only("padH", 0)
    c.only("padW", 0)
    return pool.global_pool(c.b, x, 2) if c.flag("divide") else arithmetic.reduce(c.b, "Sum", x, [2, 3], keep=True)


def _over_time(c: Call) -> Value:
    """For [batch, frames, features]. A convolution's weight is [out, frames * features]."""
    kernel = c.integer("kW")
    axes = [Axis(kernel, kernel if c.integer("dW") == -1 else c.integer("dW"))]

    def layer(x: Value) -> Value:
        if c.module.type == "TemporalMaxPooling":
            return pool.max_pool(c.b, x, axes, "bigdl")
        weight, outputs, inputs = c.tensor("weight"), c.integer("outputFrameSize"), c.integer("inputFrameSize")
        expect.weight_shape(c.b, weight, "weight", (outputs, kernel * inputs))
        return conv.convolve(c.b, x, weight.reshape((outputs, kernel, inputs)).permute((0, 2, 1)), c.bias(), axes)

    return layout.batched(c.b, c.x, 3, lambda x: layout.channels_last(c.b, x, layer))


CLASSES: Classes = {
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
