"""Convolutions over a batch with its channels first. See `layout.batched` and `layout.channels_last` for others."""

from collections.abc import Sequence
from typing import Any

from nnconvert._layers import expect, pad, sliding
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import product, sample
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis, Convention, Slide
from nnconvert._model.tensor import Tensor


def convolve(
    b: Builder,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    axes: Sequence[Axis],
    convention: Convention = "torch",
    *,
    groups: int = 1,
    mode: pad.Mode = "constant",
) -> Value:
    """`weight` is [out, in / groups, *kernel]. `mode` is what the padding holds."""
    slide = Slide("conv", tuple(axes))
    outputs, inputs_a_group = _check_weight(b, x, weight, slide, groups)
    expect.weight_shape(b, bias, "bias", (outputs,))
    expect.size(b, x, 1, inputs_a_group * groups)
    fit = sliding.fit(b, x, slide, convention)
    if mode == "constant":
        x, pads = sliding.padded(b, x, fit.pads, 0)
    else:
        margins = [(b.pin(before)[0], b.pin(after)[0]) for before, after in fit.pads]
        x, pads = pad.pad(b, x, margins, mode), [0, 0] * len(axes)
    b.multiply_adds += sample(product((x.shape[0], *fit.output))) * weight.numel
    constants = b.weight(weight, "weight"), b.weight(bias, "bias") if bias else None
    shape = (x.shape[0], outputs, *fit.output)
    return b.emit("Conv", x, *constants, shape=shape, group=groups, pads=pads, **sliding.attributes(slide))


def convolve_transposed(
    b: Builder,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    axes: Sequence[Axis],
    convention: Convention = "torch",
    *,
    groups: int = 1,
) -> Value:
    """`weight` is [in, out / groups, *kernel]."""
    slide = Slide("deconv", tuple(axes))
    inputs, outputs_a_group = _check_weight(b, x, weight, slide, groups)
    outputs = outputs_a_group * groups
    expect.weight_shape(b, bias, "bias", (outputs,))
    expect.size(b, x, 1, inputs)
    fit = sliding.fit(b, x, slide, convention)
    b.multiply_adds += sample(product((x.shape[0], *x.shape[2:]))) * weight.numel
    starts, ends = ([sample(sides[end]) for sides in fit.pads] for end in (0, 1))
    extra = [axis.output_padding for axis in axes]
    if min(ends) < 0 or any(axis.output_padding >= axis.stride for axis in axes):
        # Runtimes lengthen the output by less than a stride, so the input gets zeros and the surplus is cropped.
        missing = [max(amount - end, 0) for amount, end in zip(extra, ends, strict=True)]
        x = pad.grow(b, x, [(0, amount) for amount in missing])
        ends = [end - axis.output_padding + n * axis.stride for end, axis, n in zip(ends, axes, missing, strict=True)]
        extra = [0] * len(axes)
    constants = b.weight(weight, "weight"), b.weight(bias, "bias") if bias else None
    options: dict[str, Any] = {
        "group": groups,
        "pads": starts + ends,
        "output_padding": extra,
        **sliding.attributes(slide),
    }
    return b.emit("ConvTranspose", x, *constants, shape=(x.shape[0], outputs, *fit.output), **options)


def _check_weight(b: Builder, x: Value, weight: Tensor, slide: Slide, groups: int) -> tuple[int, int]:
    """Returns the weight's first two sizes."""
    first, second, *_ = (*weight.shape, 0, 0)
    expect.weight_shape(b, weight, "weight", (first, second, *(axis.kernel for axis in slide.axes)))
    if not weight.numel or groups < 1 or first % groups:
        raise b.unsupported(f"its weight does not divide into {groups} groups")
    expect.rank(b, x, len(slide.axes) + 2)
    return first, second
