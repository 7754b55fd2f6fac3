"""Convolutions and poolings, and the two other layers that multiply by a matrix: Linear and LookupTable."""

import math
from collections.abc import Callable
from functools import partial

from nnconvert._frontends.kernels import standard_kernel
from nnconvert._frontends.torch7.settings import Rule, Torch7Settings
from nnconvert._layers import arithmetic, conv, dense, expect, layout, norm, pool
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis, Convention
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import shape_text

# The letters that end the fields of each axis (kH, padW), in the order of the tensor's axes.
_SPATIAL, _VOLUMETRIC = "HW", "THW"
WindowRule = Callable[[Torch7Settings, Value, list[Axis]], Value]


def batch_last(rule: Rule) -> Rule:
    """ccn2 keeps images as [C, H, W, N]."""

    def lower(layer: Torch7Settings, x: Value) -> Value:
        expect.rank(layer.b, x, 4)
        return layout.move_axis(layer.b, rule(layer, layout.move_axis(layer.b, x, 3, 0)), 0, 3)

    return lower


def _sliding(rule: WindowRule, letters: str, layer: Torch7Settings, x: Value) -> Value:
    return layout.batched(layer.b, x, len(letters) + 2, lambda batch: rule(layer, batch, _axes(layer, letters)))


def _axes(layer: Torch7Settings, letters: str) -> list[Axis]:
    """Convolutions before mid-2015 have one `padding` or none, and the earliest no stride."""
    axes = []
    for letter in letters:
        pad = layer.integer("padding" if layer.has("padding") else f"pad{letter}", 0)
        kernel, stride = layer.count(f"k{letter}"), layer.count(f"d{letter}", 1)
        dilation, extra = layer.count(f"dilation{letter}", 1), layer.integer(f"adj{letter}", 0)
        axes.append(Axis(kernel, stride, dilation, (pad, pad), extra))
    return axes


def _convention(layer: Torch7Settings) -> Convention:
    return "torch7" if layer.module.class_name.startswith("nn.") else "cudnn"


def _weight(layer: Torch7Settings, shape: Shape) -> Tensor:
    """Several classes store their weight as a matrix."""
    weight = layer.tensor("weight")
    if weight.numel != math.prod(shape):
        raise layer.b.unsupported(
            f"its weight is {shape_text(weight.shape)}, where its options call for {shape_text(shape)}"
        )
    return weight.reshape(shape)


def _convolution(layer: Torch7Settings, x: Value, axes: list[Axis]) -> Value:
    inputs, outputs, groups = layer.count("nInputPlane"), layer.count("nOutputPlane"), layer.count("groups", 1)
    weight = _weight(layer, (outputs, inputs // groups, *(axis.kernel for axis in axes)))
    return conv.convolve(layer.b, x, weight, layer.affine.bias, axes, _convention(layer), groups=groups)


def _full_convolution(layer: Torch7Settings, x: Value, axes: list[Axis]) -> Value:
    if layer.module.class_name == "nn.VolumetricFullConvolution" and not layer.has("adjW"):
        raise layer.b.unsupported("it has no adjW, so it is from a release that laid out its weight in another way")
    inputs, outputs, groups = layer.count("nInputPlane"), layer.count("nOutputPlane"), layer.count("groups", 1)
    weight = _weight(layer, (inputs, outputs // groups, *(axis.kernel for axis in axes)))
    return conv.convolve_transposed(layer.b, x, weight, layer.affine.bias, axes, "torch7", groups=groups)


def _max_pooling(layer: Torch7Settings, x: Value, axes: list[Axis]) -> Value:
    layer.walk.pooled[layer.module] = x
    return pool.max_pool(layer.b, x, axes, _convention(layer), ceil=layer.flag("ceil_mode"))


def _max_unpooling(layer: Torch7Settings, x: Value) -> Value:
    """Pools once more, now for the indices, so that a pooling with no unpooling computes none."""
    b, pooling = layer.b, layer.get("pooling")
    has_run = isinstance(pooling, Module) and pooling in layer.walk.pooled
    if not has_run or pooling.class_name != "nn.SpatialMaxPooling":
        raise b.unsupported("the nn.SpatialMaxPooling that it undoes does not run before it")
    pooled, undone = layer.walk.pooled[pooling], Torch7Settings(layer.walk, pooling)
    _, indices = pool.max_pool_with_indices(b, pooled, _axes(undone, _SPATIAL), "torch7", ceil=undone.flag("ceil_mode"))
    b.window = None
    return layout.batched(b, x, 4, lambda batch: pool.max_unpool(b, batch, indices, pooled.shape[2:]))


def _average_pooling(layer: Torch7Settings, x: Value, axes: list[Axis]) -> Value:
    ceil, count_padding = layer.flag("ceil_mode"), layer.flag("count_include_pad", default=True)
    means = pool.average_pool(layer.b, x, axes, _convention(layer), ceil=ceil, count_padding=count_padding)
    sums = layer.module.class_name == "nn.SpatialAveragePooling" and not layer.flag("divide")  # as all did until 2015
    return arithmetic.multiply(layer.b, means, math.prod(axis.kernel for axis in axes)) if sums else means


def _subsampling(layer: Torch7Settings, x: Value, axes: list[Axis]) -> Value:
    return norm.scale_channels(layer.b, pool.average_pool(layer.b, x, axes, "torch7", divisor=1), layer.affine)


def _stochastic_pooling(layer: Torch7Settings, x: Value, axes: list[Axis]) -> Value:
    """At evaluation each value is weighted by its share of the window's sum."""
    b = layer.b
    squares, sums = (
        pool.average_pool(b, part, axes, "cudnn", ceil=True, divisor=1) for part in (arithmetic.power(b, x, 2), x)
    )
    return arithmetic.where(b, arithmetic.compare(b, "Equal", sums, 0), 0, arithmetic.divide(b, squares, sums))


def _temporal(rule: WindowRule, layer: Torch7Settings, x: Value) -> Value:
    """Sequences are [N, T, C]."""

    def lower(batch: Value) -> Value:
        return layout.channels_last(layer.b, batch, lambda maps: rule(layer, maps, _axes(layer, "W")))

    return layout.batched(layer.b, x, 3, lower)


def _temporal_convolution(layer: Torch7Settings, x: Value, axes: list[Axis]) -> Value:
    weight = _weight(layer, (layer.count("outputFrameSize"), axes[0].kernel * layer.count("inputFrameSize")))
    return conv.convolve(layer.b, x, standard_kernel(layer.module, weight), layer.affine.bias, axes, "torch7")


def _ccn2_convolution(layer: Torch7Settings, x: Value) -> Value:
    """Its weight has the outputs last, and its output size rounds up."""
    kernel, stride = layer.count("kH"), layer.count("dH")
    pad, groups = layer.integer("padding"), layer.count("groups", 1)
    weight = _weight(layer, (layer.count("nInputPlane") // groups, kernel, kernel, layer.count("nOutputPlane")))
    axes = [Axis(kernel, stride, padding=(pad, pad + stride - 1))] * 2
    return conv.convolve(layer.b, x, weight.permute((3, 0, 1, 2)), layer.affine.bias, axes, groups=groups)


def _ccn2_pooling(pooling: Callable[..., Value], layer: Torch7Settings, x: Value) -> Value:
    kernel, stride = layer.count("kW"), layer.count("dW")
    if any((size - kernel) % stride for size in layer.b.pin(*x.shape[2:])):
        raise layer.b.misfit(
            x, "needs a size that its windows fit exactly, since ccn2's releases round in different ways"
        )
    return pooling(layer.b, x, [Axis(kernel, stride)] * 2)


def _linear(layer: Torch7Settings, x: Value) -> Value:
    expect.rank(layer.b, x, 2, 1)
    return dense.linear(layer.b, x, layer.tensor("weight"), layer.affine.bias)


def _lookup(layer: Torch7Settings, x: Value) -> Value:
    expect.rank(layer.b, x, 2, 1)
    max_norm = layer.number("maxNorm") if layer.flag("maxNorm") else None
    return dense.lookup(layer.b, x, layer.tensor("weight"), 1, max_norm, layer.number("normType", 2))


# Each of these exists as Spatial... and as Volumetric..., in the packages named.
_FAMILIES: dict[str, tuple[WindowRule, tuple[str, ...]]] = {
    "Convolution": (_convolution, ("nn", "cudnn")),
    "DilatedConvolution": (_convolution, ("nn", "cudnn")),
    "FullConvolution": (_full_convolution, ("nn", "cudnn")),
    "MaxPooling": (_max_pooling, ("nn", "cudnn")),
    "DilatedMaxPooling": (_max_pooling, ("nn",)),
    "AveragePooling": (_average_pooling, ("nn", "cudnn")),
}
LAYERS: dict[str, Rule] = {
    **{
        f"{package}.{kind}{family}": partial(_sliding, rule, letters)
        for family, (rule, packages) in _FAMILIES.items()
        for package in packages
        for kind, letters in (("Spatial", _SPATIAL), ("Volumetric", _VOLUMETRIC))
    },
    "nn.SpatialConvolutionMM": partial(_sliding, _convolution, _SPATIAL),
    "nn.SpatialSubSampling": partial(_sliding, _subsampling, _SPATIAL),
    "inn.SpatialStochasticPooling": partial(_sliding, _stochastic_pooling, _SPATIAL),
    "nn.SpatialMaxUnpooling": _max_unpooling,
    "nn.TemporalConvolution": partial(_temporal, _temporal_convolution),
    "nn.TemporalMaxPooling": partial(_temporal, _max_pooling),
    "ccn2.SpatialConvolution": batch_last(_ccn2_convolution),
    "ccn2.SpatialMaxPooling": batch_last(partial(_ccn2_pooling, pool.max_pool)),
    "ccn2.SpatialAvgPooling": batch_last(partial(_ccn2_pooling, pool.average_pool)),
    "nn.Linear": _linear,
    "nn.LookupTable": _lookup,
}
