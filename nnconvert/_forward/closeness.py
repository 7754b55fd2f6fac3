"""How far two results are apart, and how far they may be."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnconvert._model.arrays import Array
from nnconvert._wording import shape_text

# Other roundings may move a result this many times further than the ones that were measured.
_MARGIN = 10
_SMALLEST_FILLER = 1e4
_BLOCK_VALUES = 1 << 16  # whose difference stays in the processor's cache
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # below it few digits are left, and a runtime may give 0


class Tolerance(NamedTuple):
    """Each but `floor` is a share of the largest expected value."""

    layer: float
    output: float
    step: float  # about one rounding
    floor: float  # absolute: runtimes approximate exp and tanh to this, and float16 holds nothing smaller


SINGLE = Tolerance(layer=3e-5, output=3e-4, step=2.4e-7, floor=5e-7)
HALF = Tolerance(layer=4e-3, output=2e-2, step=1e-3, floor=5e-7)


class Gap(NamedTuple):
    absolute: float  # infinite where shapes, NaNs or infinities differ
    scale: float  # the largest finite expected magnitude
    problem: str | None = None  # why it is infinite

    @property
    def relative(self) -> float:
        if not self.scale:
            return math.inf if self.absolute else 0.0
        return self.absolute / self.scale

    def __str__(self) -> str:
        return self.problem or f"is off by {self.absolute:.3g} where values reach {self.scale:.3g}"


class Agreement(NamedTuple):
    layers: int
    error: float  # of the outputs, as a share of their scale


class NoProofError(Exception):
    """The other side gives NaN, and agreeing on that proves nothing."""


def gaps(found: Sequence[Array], wanted: Sequence[Array]) -> list[Gap]:
    if len(found) != len(wanted):
        return [Gap(math.inf, 1.0, f"gives {len(found)} tensors in place of {len(wanted)}")]
    return [gap(one, other) for one, other in zip(found, wanted, strict=True)]


def worst(found: Sequence[Array], wanted: Sequence[Array]) -> Gap:
    return max(gaps(found, wanted), key=lambda one: one.relative, default=Gap(0.0, 0.0))


def gap(found: Array, wanted: Array) -> Gap:
    """Equal infinities agree. A NaN agrees with nothing."""
    if found.shape != wanted.shape:
        return Gap(math.inf, 1.0, f"has the shape {shape_text(found.shape)} in place of {shape_text(wanted.shape)}")
    found, wanted = (x.astype(np.promote_types(x.dtype, np.float32), copy=False) for x in (found, wanted))
    with np.errstate(invalid="ignore", over="ignore"):
        absolute = _largest_difference(found, wanted)
    if math.isfinite(absolute):
        scale = _largest(wanted)
        if scale >= _SMALLEST_FILLER:  # a mask's -1e9 would make any error look small
            scale = _largest(wanted[(np.abs(wanted) < _SMALLEST_FILLER) | (found != wanted)]) or scale
        return Gap(absolute, scale)
    finite = np.isfinite(found) & np.isfinite(wanted)
    if (found[~finite] != wanted[~finite]).any():
        kind = "NaN" if np.isnan(found).any() else "infinity" if np.isinf(found).any() else "numbers"
        return Gap(math.inf, 1.0, f"gives {kind} where it should not")
    return Gap(_largest(found[finite].astype(np.float64) - wanted[finite]), _largest(wanted[finite]))


def beyond(
    found: Sequence[Array], wanted: Sequence[Array], nearby: Sequence[Sequence[Array]], share: float, floor: float
) -> Iterator[tuple[int, Gap]]:
    """The tensors that are further from `wanted` than rounding explains. Rounding alone gave those in `nearby`."""
    noises = [gaps(other, wanted) for other in nearby]
    for number, (gap, *noise) in enumerate(zip(gaps(found, wanted), *noises, strict=False)):
        measured = max((one.absolute for one in noise if not one.problem), default=0)
        if gap.absolute > share * gap.scale + max(floor, _SMALLEST_NORMAL) + _MARGIN * measured:
            yield number, gap


def nudged(arrays: Sequence[Array], step: float) -> list[Array]:
    """The floats moved up or down by this share, as a rounding might."""
    signs = np.random.default_rng(0)
    return [
        x * (1 + step * signs.choice(np.array([-1, 1], np.float32), x.shape)) if step and x.dtype.kind == "f" else x
        for x in arrays
    ]


def has_nan(arrays: Sequence[Array]) -> bool:
    return any(array.dtype.kind == "f" and math.isnan(array.max(initial=0)) for array in arrays)


def _largest_difference(found: Array, wanted: Array) -> float:
    if found.size <= _BLOCK_VALUES:
        return _largest(found - wanted)
    ours, theirs = found.reshape(-1), wanted.reshape(-1)
    blocks = (slice(start, start + _BLOCK_VALUES) for start in range(0, ours.size, _BLOCK_VALUES))
    return _largest(np.array([_largest(ours[block] - theirs[block]) for block in blocks]))


def _largest(values: Array) -> float:
    return abs(float(np.maximum(values.max(initial=0), -values.min(initial=0))))
