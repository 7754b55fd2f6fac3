"""How far apart two tensors of one shape are, in one streaming pass."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnconvert._formats.write.stream import named_chunks
from nnconvert._model.arrays import Array, numpy_dtype
from nnconvert._model.cast import cast_array
from nnconvert._model.dtype import DType
from nnconvert._model.tensor import Tensor

# A float32 sum of squares in this range has lost nothing to underflow, and holds no infinity or NaN.
_SAFE_SQUARES = (1e-25, 1e30)
_BLOCK_VALUES = 1 << 17  # three float32 blocks stay in the processor's cache


class AllcloseTolerance(NamedTuple):
    relative: float
    absolute: float


@dataclass
class Distance:
    """A NaN equals a NaN. Where only one side is NaN or infinite, the distance is infinite."""

    norm: float = 0.0  # of the first tensor's finite values
    change: float = 0.0  # the norm of the difference
    max_abs: float = 0.0
    is_close: bool = True
    is_cast: bool = True  # one is exactly the other, cast to its dtype
    is_measured: bool = True
    is_relaid: bool = False  # the first was brought into the layout of the second

    @property
    def relative(self) -> float:
        return relative_change(self.change, self.norm)


def relative_change(change: float, norm: float) -> float:
    return change / norm if norm else math.inf if change else 0.0


def measure(name: str, first: Tensor, second: Tensor, tolerance: AllcloseTolerance) -> Distance:
    if first.storage is None or second.storage is None:
        return Distance(is_close=first.storage is second.storage, is_cast=False, is_measured=False)
    if "packed" in (first.dtype.kind, second.dtype.kind):
        is_same = first.dtype == second.dtype and first.sha256() == second.sha256()
        return Distance(is_close=is_same, is_cast=False, is_measured=is_same)
    distance = Distance()
    second_is_cast = first_is_cast = first.dtype != second.dtype
    with np.errstate(all="ignore"):
        for a, b in _aligned(_arrays(name, first), _arrays(name, second)):
            second_is_cast = second_is_cast and _is_cast(a, b, second.dtype)
            first_is_cast = first_is_cast and _is_cast(b, a, first.dtype)
            if any(tolerance) or not _add_quickly(distance, a, b):
                _add_carefully(distance, a, b, tolerance)
    is_lossless = not distance.max_abs
    may_round = first.dtype.kind == second.dtype.kind and first.dtype.kind in ("float", "complex")
    distance.is_cast = (first_is_cast or second_is_cast) and (is_lossless or may_round)
    return distance


def _arrays(name: str, tensor: Tensor) -> Iterator[Array]:
    dtype = numpy_dtype(tensor.dtype)
    return (np.frombuffer(chunk, dtype) for chunk in named_chunks(name, tensor) if len(chunk))


def _aligned(first: Iterable[Array], second: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    b = np.empty(0)
    for a in first:
        while len(a):
            b = b if len(b) else next(second)
            length = min(len(a), len(b), _BLOCK_VALUES)
            yield a[:length], b[:length]
            a, b = a[length:], b[length:]
    next(second, None)  # its CRC is checked after its last piece


def _is_cast(original: Array, result: Array, dtype: DType) -> bool:
    if original.dtype.kind == "c" and dtype.kind != "complex":
        return False
    expected = cast_array(original, dtype)
    return expected.tobytes() == result.tobytes() or bool(_equal(expected, result).all())


def _equal(a: Array, b: Array) -> Array:
    equal: Array = (a == b) | ((a != a) & (b != b))
    return equal


def _add_quickly(distance: Distance, a: Array, b: Array) -> bool:
    """The usual case, in float32. Returns False, having added nothing, where that would not be accurate."""
    if any(side.itemsize > 4 or side.dtype.kind in "iub" for side in (a, b)):
        return False
    a, b = a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)
    difference = b - a
    squares, change = float(np.dot(a, a)), float(np.dot(difference, difference))
    largest = float(max(difference.max(), -difference.min()))
    low, high = _SAFE_SQUARES
    if not (low < squares < high and (low < change < high or largest == 0)):
        return False
    _add(distance, math.sqrt(squares), math.sqrt(change), largest, largest == 0)
    return True


def _add_carefully(distance: Distance, a: Array, b: Array, tolerance: AllcloseTolerance) -> None:
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    x, y = a.astype(wide), b.astype(wide)
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # float64 cannot tell large integers apart
        gaps = (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64)
    else:
        gaps = np.where(_equal(x, y), 0, np.abs(y - x))
        gaps[np.isnan(gaps)] = np.inf
    sizes = np.where(np.isfinite(x), np.abs(x), 0)
    is_close = bool((gaps <= tolerance.absolute + tolerance.relative * sizes).all())
    _add(distance, _norm(sizes), _norm(gaps), float(gaps.max()), is_close)


def _norm(sizes: Array) -> float:
    largest = float(sizes.max())
    return largest * math.sqrt(np.square(sizes / largest).sum()) if 0 < largest < math.inf else largest


def _add(distance: Distance, norm: float, change: float, largest: float, is_close: bool) -> None:
    distance.norm, distance.change = math.hypot(distance.norm, norm), math.hypot(distance.change, change)
    distance.max_abs = max(distance.max_abs, largest)
    distance.is_close &= is_close
