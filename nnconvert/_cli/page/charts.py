"""The geometry of the page's charts. Positions are percentages, so a chart fits any width, its text unscaled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnconvert._model.arrays import array_chunks
from nnconvert._model.cast import dequantized
from nnconvert._model.tensor import Tensor
from nnconvert._weights.statistics import Statistics, real_values

BINS, BAR_HEIGHT = 41, 24
_MOST_SAMPLES = 1 << 18
_MOST_TICKS = 6


class Tick(NamedTuple):
    at: float
    label: str


class Axis:
    """Spans `values` between round numbers: powers of ten if `is_log`."""

    def __init__(self, values: Sequence[float], *, is_log: bool = False, is_whole: bool = False) -> None:
        self._is_log = is_log
        low, high = self._warp(min(values)), self._warp(max(values))
        wanted = max((high - low) / _MOST_TICKS or abs(high) or 1, 1 if is_log or is_whole else 1e-300)
        power = 10.0 ** math.floor(math.log10(wanted))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        self._low, self._span = first * step, (last - first) * step
        self.ticks = [
            Tick(round(100 * i / (last - first), 2), self._label((first + i) * step)) for i in range(last - first + 1)
        ]

    def place(self, value: float) -> float:
        return round(100 * (self._warp(value) - self._low) / self._span, 2)

    def _warp(self, value: float) -> float:
        return math.log10(value) if self._is_log else value

    def _label(self, at: float) -> str:
        if not self._is_log:
            return f"{at:,g}"
        return f"{10.0**at:g}" if -3 <= at <= 3 else f"1e{at:.0f}"


def histogram(tensor: Tensor, found: Statistics) -> str:
    """An SVG path of bars from the least finite value to the greatest. A large tensor is sampled evenly."""
    if math.isnan(found.rms):
        return ""
    counts = np.zeros(BINS, np.int64)
    if found.min / 2 == found.max / 2:
        counts[BINS // 2] = 1
    else:
        stride = 1 + found.count // _MOST_SAMPLES
        while math.gcd(stride, found.count) > 1:  # or the sample would come from a few columns
            stride += 1
        for chunk in array_chunks(dequantized(tensor)):
            values = real_values(chunk[::stride]).astype(np.float64)
            shares = (values[np.isfinite(values)] / 2 - found.min / 2) / (found.max / 2 - found.min / 2)
            counts += np.bincount(np.minimum(shares * BINS, BINS - 1).astype(np.intp), minlength=BINS)
        counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)  # the extremes, which a sample may miss
    tops = BAR_HEIGHT - np.ceil(counts / counts.max() * BAR_HEIGHT).astype(int)
    return f"M0 {BAR_HEIGHT}{''.join(f'V{top}h1' for top in tops)}V{BAR_HEIGHT}z"
