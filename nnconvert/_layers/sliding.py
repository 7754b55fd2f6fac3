"""Restates a framework's window as explicit pads that give its output at every input size."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from nnconvert._layers import expect, window
from nnconvert._layers.builder import Builder
from nnconvert._layers.errors import Wanted
from nnconvert._layers.pad import grow
from nnconvert._layers.size import Dim, Dims, known, larger, sample, samples
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis, Convention, Placement, Slide, WindowError
from nnconvert._model.graph import Window

Margins = tuple[tuple[Dim, Dim], ...]
_ROLES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


class Fit(NamedTuple):
    """For each spatial axis. Under the plain floor rule, `pads` give `output`."""

    output: Dims
    stated: Margins  # the framework's own padding, which an average may count
    pads: Margins  # `stated`, with the overhang of ceil mode added or a dropped window taken off


def fit(b: Builder, x: Value, slide: Slide, convention: Convention) -> Fit:
    """Where the windows fall on a channels-first batch. It records the layer's window."""
    sizes = spatial_sizes(b, x, len(slide.axes))
    try:
        placement = window.place(slide, samples(sizes), convention)
    except WindowError as error:
        if error.axis is None:
            raise b.unsupported(str(error)) from None
        axis = error.axis + 2
        wanted = Wanted(axis=axis, found=sample(x.shape[axis]), too_small=True)
        raise b.misfit(x, f"needs a larger axis {axis} ({error})", wanted) from None
    b.window = window_of(slide, placement)
    stated: Margins = placement.pads
    pads: Margins = placement.exact_pads
    if slide.op != "deconv":
        stated = tuple(map(_stated_pads, slide.axes, sizes))
        pads = tuple(map(partial(_floor_pads, slide, convention), slide.axes, stated))
    output = tuple(map(partial(_output_size, slide), slide.axes, sizes, pads))
    return Fit(output, stated, pads)


def window_of(slide: Slide, placement: Placement) -> Window:
    kernel, stride, dilation = zip(*(axis[:3] for axis in slide.axes), strict=True)
    return Window(kernel, stride, dilation, placement.pads, transposed=slide.op == "deconv")


def spatial_sizes(b: Builder, x: Value, count: int) -> Dims:
    expect.rank(b, x, count + 2)
    expect.name_axes(x.shape[2:], _ROLES[count])
    return x.shape[2:]


def padded(
    b: Builder, x: Value, pads: Sequence[tuple[Dim, Dim]], fill: float, below: Sequence[int] | None = None
) -> tuple[Value, list[int]]:
    """The input and the `pads` attribute of a node. A Pad node serves where pads vary, or are not `below` these."""
    attribute = [known(sides[end]) for end in (0, 1) for sides in pads]
    numbers = [number for number in attribute if number is not None]
    fits = below is None or all(number < bound for number, bound in zip(numbers, [*below, *below], strict=False))
    if len(numbers) == len(attribute) and fits:
        return x, numbers
    return grow(b, x, pads, fill=fill), [0] * len(attribute)


def attributes(slide: Slide) -> dict[str, Any]:
    found = {"kernel_shape": [axis.kernel for axis in slide.axes], "strides": [axis.stride for axis in slide.axes]}
    dilations = [axis.dilation for axis in slide.axes]
    return found | {"dilations": dilations} if max(dilations) > 1 else found


def _stated_pads(axis: Axis, size: Dim) -> tuple[Dim, Dim]:
    if not isinstance(axis.padding, str):
        return axis.padding
    if known(size) is not None or axis.stride == 1 or axis.span == 1:
        return window.same_pads(axis, sample(size))
    total = larger((size - 1) // axis.stride * axis.stride + axis.span - size, 0)
    half = total // 2
    return (half, total - half) if axis.padding == "same" else (total - half, half)


def _floor_pads(slide: Slide, convention: Convention, axis: Axis, stated: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
    """Rounding up is rounding down with stride - 1 more pads; a window starts inside if fewer than its span follow."""
    if isinstance(axis.padding, str):
        return stated
    before, after = axis.padding
    if window.rounds_up(slide, convention):
        after += axis.stride - 1
    if window.drops_last_window(slide, convention):
        after = max(min(after, axis.span - 1), after - axis.stride)  # only ever one window is dropped
    return before, after


def _output_size(slide: Slide, axis: Axis, size: Dim, pads: tuple[Dim, Dim]) -> Dim:
    """Keeps the very `size` where it can, so that the graph shows that the two are equal."""
    if slide.op == "deconv":
        return size * axis.stride + (axis.span + axis.output_padding - axis.stride - sum(pads))
    return (size + (sum(pads) - axis.span + axis.stride)) // axis.stride
