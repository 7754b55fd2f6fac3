"""Layers that trade positions for channels."""

from collections.abc import Sequence

from nnconvert._layers import expect, layout, pad, sliding
from nnconvert._layers.arithmetic import binary, filled, positions
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import product
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis, Slide
from nnconvert._model.dtype import INT64


def pixel_shuffle(b: Builder, x: Value, factor: int) -> Value:
    """Over the last three axes."""
    expect.rank_from(b, x, 3)
    expect.multiple(b, x, -3, factor * factor)
    *leading, channels, height, width = x.shape
    expect.name_axes((height, width), ("height", "width"))
    shape = (channels // (factor * factor), height * factor, width * factor)
    images = layout.reshape(b, x, (product(leading), channels, height, width))
    y = b.emit("DepthToSpace", images, shape=(images.shape[0], *shape), blocksize=factor, mode="CRD")
    return layout.reshape(b, y, (*leading, *shape))


def pixel_unshuffle(b: Builder, x: Value, factor: int) -> Value:
    expect.rank_from(b, x, 3)
    expect.multiple(b, x, -2, factor)
    expect.multiple(b, x, -1, factor)
    *leading, channels, height, width = x.shape
    expect.name_axes((height, width), ("height", "width"))
    height, width = height // factor, width // factor
    blocks = layout.reshape(b, x, (product((*leading, channels)), height, factor, width, factor))
    shape = (*leading, channels * (factor * factor), height, width)
    return layout.reshape(b, layout.transpose(b, blocks, (0, 2, 4, 1, 3)), shape)


def channel_shuffle(b: Builder, x: Value, groups: int) -> Value:
    expect.rank_from(b, x, 3)
    return layout.reshape(b, layout.swap_axes(b, layout.unflatten(b, x, 1, (groups, -1)), 1, 2), x.shape)


def unfold(b: Builder, x: Value, axes: Sequence[Axis]) -> Value:
    """[N, C, H, W] to [N, C * elements of a window, windows]."""
    fit = sliding.fit(b, x, Slide("conv", tuple(axes)), "torch")
    x = pad.grow(b, x, fit.pads)
    for index in (1, 0):
        axis = axes[index]
        within = binary(b, "Mul", layout.unsqueeze(b, positions(b, axis.kernel), 1), axis.dilation, INT64)
        starts = binary(b, "Mul", positions(b, fit.output[index]), axis.stride, INT64)
        x = layout.take(b, x, 2 + index, binary(b, "Add", within, starts, INT64))
    x = layout.transpose(b, x, (0, 1, 2, 4, 3, 5))
    return layout.reshape(b, x, (x.shape[0], product(x.shape[1:4]), product(x.shape[4:])))


def fold(b: Builder, x: Value, sizes: Sequence[int], axes: Sequence[Axis]) -> Value:
    """Undoes `unfold`, adding up overlaps. A transposed convolution does it, since Col2Im needs opset 18."""
    rooms = [size + sum(axis.stated_pads) - axis.span for size, axis in zip(sizes, axes, strict=True)]
    if min(rooms) < 0:
        raise b.unsupported("its kernel is larger than its output")
    counts = [room // axis.stride + 1 for room, axis in zip(rooms, axes, strict=True)]
    area = axes[0].kernel * axes[1].kernel
    expect.multiple(b, x, 1, area)
    expect.size(b, x, 2, counts[0] * counts[1])
    batch, channels = x.shape[0], x.shape[1] // area
    windows = layout.reshape(b, x, (batch * channels, area, *counts))
    identity = b.emit("EyeLike", filled(b, (area, area), 0))
    kernel = layout.reshape(b, identity, (area, 1, axes[0].kernel, axes[1].kernel))
    covered = [(count - 1) * axis.stride + axis.span for count, axis in zip(counts, axes, strict=True)]
    options = sliding.attributes(Slide("deconv", tuple(axes)))
    y = b.emit("ConvTranspose", windows, kernel, shape=(windows.shape[0], 1, *covered), **options)
    before = [axis.stated_pads[0] for axis in axes]
    y = pad.pad(b, y, [(-p, size + p - n) for p, size, n in zip(before, sizes, covered, strict=True)])
    return layout.reshape(b, y, (batch, channels, *sizes))
