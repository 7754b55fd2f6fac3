"""Statistics of tensors, in one streaming pass."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple

import numpy as np

from nnconvert import _limits
from nnconvert._model.arrays import Array, array_chunks
from nnconvert._model.cast import dequantized
from nnconvert._model.tensor import Tensor, find_ties
from nnconvert._progress import Meter, Progress

_THREADS = 2
# Below this, numpy's calls are so short that threads would only queue for the interpreter.
_THREADED_FROM_BYTES = 1 << 18
# float32 sums of this many terms are good to about 1e-7. The blocks' sums are then added in float64.
_BLOCK = 1024
_ONES = np.ones(_BLOCK, np.float32)
# Between these, squares and their sums are safe in float32.
_TINY, _HUGE = 1e-12, 1e12
_FLOAT16_ROUNDS_TO_ZERO = 2.0**-25
_DEAD_ROW_SCALE = 1e-3
_MOST_ROWS = 1 << 20


@dataclass(frozen=True, slots=True)
class Statistics:
    """The first five describe the finite values, and are NaN if there is none. A complex value counts as its size."""

    mean: float
    std: float  # of the population: divided by n
    min: float
    max: float
    rms: float
    count: int
    nan: int
    inf: int
    zeros: int
    underflows: int  # values that are not zero, but would be in float16
    dead_rows: int | None  # slices along the first axis whose rms is below a thousandth of the tensor's

    @property
    def peak(self) -> float:
        return max(-self.min, self.max)


def measure(tensors: Mapping[str, Tensor], progress: Progress | None = None) -> dict[str, Statistics]:
    """Leaves out tensors without values and those that cannot be decoded or expanded. Tied tensors are read once."""
    stored = {name: tensor for name, tensor in tensors.items() if tensor.storage and tensor.numel}
    stored = {name: tensor for name, tensor in stored.items() if tensor.expanded_bytes <= _limits.EXPANDED_BYTES.most}
    readable = {name: tensor for name, tensor in stored.items() if tensor.dtype.kind != "packed" or tensor.decoder}
    ties = find_ties(readable)
    distinct = {name: tensor for name, tensor in readable.items() if name not in ties}
    meter = Meter(progress, sum(tensor.numel for tensor in distinct.values()))
    abandoned = Event()

    def advance(amount: int) -> None:
        if abandoned.is_set():
            raise CancelledError
        meter.advance(amount)

    pool = ThreadPoolExecutor(_THREADS)
    try:
        found = {name: _measure(t, advance) for name, t in distinct.items() if t.nbytes < _THREADED_FROM_BYTES}
        large = [name for name in distinct if name not in found]
        found.update(zip(large, pool.map(lambda name: _measure(distinct[name], advance), large), strict=True))
    finally:
        abandoned.set()  # so that Ctrl-C or an error does not wait for a huge tensor
        pool.shutdown(cancel_futures=True)
    return {name: found[ties.get(name, name)] for name in readable}


def real_values(values: Array) -> Array:
    """As float32 where that is exact, or else as float64."""
    if values.dtype.kind == "c":
        return np.abs(values.astype(np.complex128))
    return values.astype(np.float32 if values.itemsize < 4 or values.dtype == np.float32 else np.float64, copy=False)


def _measure(tensor: Tensor, advance: Callable[[int], None]) -> Statistics:
    tally = _Tally()
    rows = _Rows(tensor) if len(tensor.shape) > 1 and tensor.shape[0] <= _MOST_ROWS else None
    with np.errstate(all="ignore"):
        for chunk in array_chunks(dequantized(tensor)):
            values = real_values(chunk)
            tally.add(values)
            if rows:
                rows.add(values)
            advance(len(values))
    _, mean, std, low, high = tally.moments
    rms = math.hypot(mean, std)
    dead_rows = rows.count_below(rms * _DEAD_ROW_SCALE) if rows and _TINY < rms < _HUGE else None
    return Statistics(
        mean, std, low, high, rms, tensor.numel, tally.nan, tally.inf, tally.zeros, tally.underflows, dead_rows
    )


class _Moments(NamedTuple):
    size: int = 0
    mean: float = math.nan
    std: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def merged(self, other: "_Moments") -> "_Moments":
        """The pooled variance, arranged so that no step overflows or cancels."""
        if not self.size:
            return other
        size = self.size + other.size
        ours, theirs = self.size / size, other.size / size
        half_gap = other.mean / 2 - self.mean / 2
        between = half_gap * math.sqrt(4 * ours * theirs)
        std = math.hypot(self.std * math.sqrt(ours), other.std * math.sqrt(theirs), between)
        mean = self.mean + half_gap * theirs + half_gap * theirs
        return _Moments(size, mean, std, min(self.low, other.low), max(self.high, other.high))


class _Tally:
    def __init__(self) -> None:
        self.moments = _Moments()
        self.nan = self.inf = self.zeros = self.underflows = 0

    def add(self, values: Array) -> None:
        edge = _FLOAT16_ROUNDS_TO_ZERO
        if near_zero := int(np.count_nonzero(values <= edge) - np.count_nonzero(values < -edge)):  # quicker than abs
            zeros = int(np.count_nonzero(values == 0))
            self.zeros += zeros
            self.underflows += near_zero - zeros
        low, high = float(values.min()), float(values.max())
        if math.isfinite(low) and math.isfinite(high):
            moments = _quick_moments(values, low, high) or _careful_moments(values, low, high)
            self.moments = self.moments.merged(moments)
            return
        self.nan += int(np.count_nonzero(np.isnan(values)))
        self.inf += int(np.count_nonzero(np.isinf(values)))
        finite = values[np.isfinite(values)]
        if len(finite):
            self.moments = self.moments.merged(_careful_moments(finite, float(finite.min()), float(finite.max())))


def _quick_moments(values: Array, low: float, high: float) -> _Moments | None:
    """From plain sums, which serve ordinary weights: of moderate size, and centred near zero."""
    if len(values) % _BLOCK or not _TINY < max(-low, high) < _HUGE:
        return None
    blocks = values.reshape(-1, _BLOCK)
    mean = float(np.vecdot(blocks, _ONES).sum(dtype=np.float64)) / len(values)
    variance = float(np.vecdot(blocks, blocks).sum(dtype=np.float64)) / len(values) - mean * mean
    return _Moments(len(values), mean, math.sqrt(variance), low, high) if variance > mean * mean else None


def _careful_moments(values: Array, low: float, high: float) -> _Moments:
    """In float64, brought near 1 by a power of two, and centred before squaring."""
    if low == high:
        return _Moments(len(values), low, 0.0, low, high)
    unit = math.ldexp(0.5, math.frexp(max(-low, high))[1])
    scaled = np.divide(values, unit, dtype=np.float64)
    mean = float(scaled.sum()) / len(values)
    scaled -= mean
    variance = float(np.square(scaled, out=scaled).sum()) / len(values)
    return _Moments(len(values), mean * unit, math.sqrt(variance) * unit, low, high)


class _Rows:
    """Each row's sum of squares, from pieces that start and end anywhere."""

    def __init__(self, tensor: Tensor) -> None:
        self._squares = np.zeros(tensor.shape[0])
        self._length, self._position = tensor.numel // tensor.shape[0], 0

    def add(self, values: Array) -> None:
        while len(values):
            row, column = divmod(self._position, self._length)
            width = min(self._length - column, len(values))
            count = 1 if column else len(values) // width
            block = values[: count * width].reshape(count, width)
            self._squares[row : row + count] += np.vecdot(block, block)
            self._position += block.size
            values = values[block.size :]

    def count_below(self, rms: float) -> int:
        return int(np.count_nonzero(self._squares < rms * rms * self._length))
