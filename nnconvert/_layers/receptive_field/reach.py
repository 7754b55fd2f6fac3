"""Which elements of one input axis each position of a later value depends on."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from nnconvert._layers.window import Axis

Extent = tuple[int, int]  # the first and the last

_LONGEST_PERIOD = 4096


class Reach(NamedTuple):
    """The extents of the first few positions, which then repeat, `step` input elements further on each time.

    One position would do for convolutions. After an upsampling, neighbours reach differently far.
    The axis counts as endless, so an extent may lie in the padding.
    """

    extents: tuple[Extent, ...] = ((0, 0),)
    step: int = 1

    @property
    def stride(self) -> Fraction:
        return Fraction(self.step, len(self.extents))

    @property
    def size(self) -> int:
        return max(last - first + 1 for first, last in self.extents)

    def at(self, position: int) -> Extent:
        periods, phase = divmod(position, len(self.extents))
        first, last = self.extents[phase]
        return first + periods * self.step, last + periods * self.step

    def windowed(self, span: int, stride: int, before: int) -> "Reach | None":
        return self._through(Fraction(stride), lambda at: (at * stride - before, at * stride - before + span - 1))

    def transposed(self, axis: Axis, cropped: int) -> "Reach | None":
        def sources(position: int) -> Extent:
            starts = range(position + cropped - axis.span + 1, position + cropped + 1, axis.dilation)
            found = [start // axis.stride for start in starts if start % axis.stride == 0]
            return (found[0], found[-1]) if found else (starts[0] // axis.stride,) * 2  # only the bias lands here

        return self._through(Fraction(1, axis.stride), sources)

    def resized(self, scale: Fraction, taps: int = 1) -> "Reach | None":
        """Each position is interpolated from `taps` neighbours: 1 for nearest, 2 for linear and 4 for cubic."""

        def sources(position: int) -> Extent:
            if taps == 1:
                return (math.floor(position / scale),) * 2
            centre = (position + Fraction(1, 2)) / scale - Fraction(1, 2)
            further = 0 if centre.denominator == 1 else taps // 2 - 1
            return math.floor(centre) - further, math.ceil(centre) + further

        return self._through(1 / scale, sources)

    def pooled_to(self, scale: Fraction) -> "Reach | None":
        """Adaptive pooling: each position covers its share of the axis, rounded outward."""
        return self._through(1 / scale, lambda at: (math.floor(at / scale), math.ceil((at + 1) / scale) - 1))

    def joined(self, other: "Reach") -> "Reach | None":
        """Of two branches that meet. None if they drift apart."""
        period = math.lcm(len(self.extents), len(other.extents))
        if self.stride != other.stride or period > _LONGEST_PERIOD:
            return None
        return Reach(tuple(_hull(self.at(at), other.at(at)) for at in range(period)), int(period * self.stride))

    def _through(self, advance: Fraction, sources: Callable[[int], Extent]) -> "Reach | None":
        """Each new position reads `sources`, which move on by `advance` for each."""
        period = (advance / len(self.extents)).denominator
        if period > _LONGEST_PERIOD:
            return None
        extents = tuple(_hull(*map(self.at, sources(position))) for position in range(period))
        return Reach(extents, int(period * advance * self.stride))


def _hull(one: Extent, other: Extent) -> Extent:
    return min(one[0], other[0]), max(one[1], other[1])
