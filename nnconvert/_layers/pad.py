"""Padding and cropping."""

from collections.abc import Sequence
from typing import Literal

from nnconvert._layers import expect, layout
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim, known
from nnconvert._layers.value import Value

Mode = Literal["constant", "reflect", "edge", "wrap"]
Margins = Sequence[tuple[int, int]]


def pad(b: Builder, x: Value, margins: Margins, mode: Mode = "constant", fill: float = 0) -> Value:
    """`margins` holds (before, after) for each of the last axes. A negative one crops."""
    expect.rank_from(b, x, len(margins))
    crops = [(max(-before, 0), max(-after, 0)) for before, after in margins]
    growth = [(max(before, 0), max(after, 0)) for before, after in margins]
    if mode == "wrap":  # wraps what is left after the crop, where the other modes read the whole input
        return _wrap(b, _crop(b, x, crops), growth)
    if mode == "reflect":
        for axis, sides in enumerate(growth, -len(margins)):
            expect.at_least(b, x, axis, max(sides) + 1)
    return _crop(b, grow(b, x, growth, mode, fill), crops)


def at_one_end(b: Builder, x: Value, axis: int, amount: int, fill: float) -> Value:
    """`x` padded by `amount` at the end of `axis`, or at its start if that is negative."""
    later_axes = x.rank - 1 - expect.axis(b, x, axis)
    return grow(b, x, [(max(-amount, 0), max(amount, 0)), *[(0, 0)] * later_axes], fill=fill)


def grow(b: Builder, x: Value, margins: Sequence[tuple[Dim, Dim]], mode: Mode = "constant", fill: float = 0) -> Value:
    """As `pad`, for margins that are never negative but may vary with the input's size."""
    if all(known(side) == 0 for sides in margins for side in sides):
        return x
    margins = [*[(0, 0)] * (x.rank - len(margins)), *margins]
    shape = [dim + (before + after) for dim, (before, after) in zip(x.shape, margins, strict=True)]
    amounts = b.sizes([sides[end] for end in (0, 1) for sides in margins])
    if mode != "constant" or fill == 0:  # which suits indices too
        return b.emit("Pad", x, amounts, shape=shape, mode=mode)
    return b.emit("Pad", b.floats(x), amounts, b.scalar(fill), shape=shape)


def _crop(b: Builder, x: Value, crops: Margins) -> Value:
    for axis, (before, after) in enumerate(crops, -len(crops)):
        x = layout.crop(b, x, axis, before, after)
    return x


def _wrap(b: Builder, x: Value, margins: Margins) -> Value:
    """By slices, since Pad wraps only from opset 19."""
    for axis, (before, after) in enumerate(margins, -len(margins)):
        expect.at_least(b, x, axis, max(before, after))
        head = [layout.narrow(b, x, axis, x.shape[axis] - before, before)] if before else []
        tail = [layout.narrow(b, x, axis, 0, after)] if after else []
        x = layout.concat(b, [*head, x, *tail], axis)
    return x
