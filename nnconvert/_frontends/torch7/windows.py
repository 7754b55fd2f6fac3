"""Convolutions and poolings, and the two other layers that multiply by a matrix: Linear and LookupTable."""

import math
from collections.abc import Callable
from functools import partial

from nnconvert._frontends.torch7.call import Call, Rule
from nnconvert._layers import arithmetic, conv, dense, expect, layout, norm, pool
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis, Convention
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import shape_text

# The letters that end the fields of each axis (kH, padW), in the order of the tensor's axes.
_SPATIAL, _VOLUMETRIC = "HW", "THW"
WindowRule = Callable[[Call, Value, list[Axis]], Value]


def batch_last(rule: Rule) -> Rule:
    """ccn2 keeps images as [C, H, W, N]."""

    def layer(c: Call, x: Value) -> Value:
        expect.rank(c.b, x, 4)
        return layout.move_axis(c.b, rule(c, layout.move_axis(c.b, x, 3, 0)), 0, 3)

    return layer


def _sliding(rule: WindowRule, letters: str, c: Call, x: Value) -> Value:
    return layout.batched(c.b, x, len(letters) + 2, lambda batch: rule(c, batch, _axes(c, letters)))


def _axes(c: Call, letters: str) -> list[Axis]:
    """Convolutions before mid-2015 have one `padding` or none, and the earliest no stride."""
    axes = []
    for letter in letters:
        pad = c.integer("padding" if c.has("padding") else f"pad{letter}", 0)
        dilation = c.count(f"dilation{letter}", 1)
        axes.append(
            Axis(c.count(f"k{letter}"), c.count(f"d{letter}", 1), dilation, (pad, pad), c.integer(f"adj{letter}", 0))
        )
    return axes


def _convention(c: Call) -> Convention:
    return "torch7" if c.module.class_name.startswith("nn.") else "cudnn"


def _weight(c: Call, shape: Shape) -> Tensor:
    """Several classes store their weight as a matrix."""
    weight = c.tensor("weight")
    if weight.numel != math.prod(shape):
        raise c.b.unsupported(
            f"its weight is {shape_text(weight.shape)}, where its options call for {shape_text(shape)}"
        )
    return weight.reshape(shape)


def _convolution(c: Call, x: Value, axes: list[Axis]) -> Value:
    groups = c.count("groups", 1)
    weight = _weight(c, (c.count("nOutputPlane"), c.count("nInputPlane") // groups, *(axis.kernel for axis in axes)))
    return conv.convolve(c.b, x, weight, c.affine.bias, axes, _convention(c), groups=groups)


def _full_convolution(c: Call, x: Value, axes: list[Axis]) -> Value:
    if c.module.class_name == "nn.VolumetricFullConvolution" and not c.has("adjW"):
        raise c.b.unsupported("it has no adjW, so it is from a release that laid out its weight in another way")
    groups = c.count("groups", 1)
    weight = _weight(c, (c.count("nInputPlane"), c.count("nOutputPlane") // groups, *(axis.kernel for axis in axes)))
    return conv.convolve_transposed(c.b, x, weight, c.affine.bias, axes, "torch7", groups=groups)


def _max_pooling(c: Call, x: Value, axes: list[Axis]) -> Value:
    c.walk.pooled[c.module] = x
    return pool.max_pool(c.b, x, axes, _convention(c), ceil=c.flag("ceil_mode"))


def _max_unpooling(c: Call, x: Value) -> Value:
    """Pools once more, now for the indices, so that a pooling with no unpooling computes none."""
    b, pooling = c.b, c.module.attributes.get("pooling")
    if not isinstance(pooling, Module) or pooling not in c.walk.pooled or pooling.class_name != "nn.SpatialMaxPooling":
        raise b.unsupported("the nn.SpatialMaxPooling that it undoes does not run before it")
    pooled, undone = c.walk.pooled[pooling], Call(c.walk, pooling)
    _, indices = pool.max_pool_with_indices(b, pooled, _axes(undone, _SPATIAL), "torch7", ceil=undone.flag("ceil_mode"))
    b.window = None
    return layout.batched(b, x, 4, lambda batch: pool.max_unpool(b, batch, indices, pooled.shape[2:]))


def _average_pooling(c: Call, x: Value, axes: list[Axis]) -> Value:
    ceil, count_padding = c.flag("ceil_mode"), c.flag("count_include_pad", default=True)
    means = pool.average_pool(c.b, x, axes, _convention(c), ceil=ceil, count_padding=count_padding)
    sums = c.module.class_name == "nn.SpatialAveragePooling" and not c.flag("divide")  # as all did until 2015
    return arithmetic.multiply(c.b, means, math.prod(axis.kernel for axis in axes)) if sums else means


def _subsampling(c: Call, x: Value, axes: list[Axis]) -> Value:
    return norm.scale_channels(c.b, pool.average_pool(c.b, x, axes, "torch7", divisor=1), c.affine)


def _stochastic_pooling(c: Call, x: Value, axes: list[Axis]) -> Value:
    """At evaluation each value is weighted by its share of the window's sum."""
    b = c.b
    squares, sums = (
        pool.average_pool(b, part, axes, "cudnn", ceil=True, divisor=1) for part in (arithmetic.power(b, x, 2), x)
    )
    return arithmetic.where(b, arithmetic.compare(b, "Equal", sums, 0), 0, arithmetic.divide(b, squares, sums))


def _temporal(rule: WindowRule, c: Call, x: Value) -> Value:
    """Sequences are [N, T, C]."""

    def layer(batch: Value) -> Value:
        return layout.channels_last(c.b, batch, lambda channels_first: rule(c, channels_first, _axes(c, "W")))

    return layout.batched(c.b, x, 3, layer)


def _temporal_convolution(c: Call, x: Value, axes: list[Axis]) -> Value:
    weight = _weight(c, (c.count("outputFrameSize"), axes[0].kernel, c.count("inputFrameSize")))
    return conv.convolve(c.b, x, weight.permute((0, 2, 1)), c.affine.bias, axes, "torch7")


def _ccn2_convolution(c: Call, x: Value) -> Value:
    """Its weight has the outputs last, and its output size rounds up."""
    kernel, stride, pad, groups = c.count("kH"), c.count("dH"), c.integer("padding"), c.count("groups", 1)
    weight = _weight(c, (c.count("nInputPlane") // groups, kernel, kernel, c.count("nOutputPlane")))
    axes = [Axis(kernel, stride, padding=(pad, pad + stride - 1))] * 2
    return conv.convolve(c.b, x, weight.permute((3, 0, 1, 2)), c.affine.bias, axes, groups=groups)


def _ccn2_pooling(pooling: Callable[..., Value], c: Call, x: Value) -> Value:
    kernel, stride = c.count("kW"), c.count("dW")
    if any((size - kernel) % stride for size in c.b.pin(*x.shape[2:])):
        raise c.b.misfit(x, "needs a size that its windows fit exactly, since ccn2's releases round in different ways")
    return pooling(c.b, x, [Axis(kernel, stride)] * 2)


def _linear(c: Call, x: Value) -> Value:
    expect.rank(c.b, x, 2, 1)
    return dense.linear(c.b, x, c.tensor("weight"), c.affine.bias)


def _lookup(c: Call, x: Value) -> Value:
    expect.rank(c.b, x, 2, 1)
    max_norm = c.number("maxNorm") if c.flag("maxNorm") else None
    return dense.lookup(c.b, x, c.tensor("weight"), 1, max_norm, c.number("normType", 2))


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
