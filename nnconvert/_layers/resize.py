"""Resampling of a batch with its channels first, with PyTorch's arithmetic.

ONNX's Resize serves wherever it agrees at every input size. Elsewhere the elements are picked and weighted by hand:
Resize rounds its output size in float32, and breaks the ties of nearest-neighbour sampling in another way.
"""

from collections.abc import Sequence
from ctypes import c_float
from functools import reduce
from typing import Any, Literal

from nnconvert._layers import expect, layout, sliding
from nnconvert._layers.arithmetic import add, binary, compare, divide, multiply, positions, subtract, where
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim, Dims, follows, sample
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32, FLOAT64, INT64

Mode = Literal["nearest", "nearest-exact", "linear", "cubic"]
_CUBIC_A = -0.75
_SMALL_IMAGE = 128  # up to this height plus width, PyTorch's CPU takes another kernel for 'nearest'


def resize_to(b: Builder, x: Value, sizes: Sequence[Dim], mode: Mode, *, align_corners: bool = False) -> Value:
    """Samples at the ratio of the sizes."""
    sliding.spatial_sizes(b, x, len(sizes))
    if mode in ("nearest", "nearest-exact"):
        return _resample(b, x, sizes, [None] * len(sizes), mode)
    shape = (*x.shape[:2], *sizes)
    return b.emit("Resize", x, None, None, b.sizes(shape), shape=shape, **_options(mode, align_corners))


def resize_by(b: Builder, x: Value, factors: Sequence[float], mode: Mode, *, align_corners: bool = False) -> Value:
    """Samples at `factors`, even where the output size was rounded."""
    sizes = scaled_sizes(b, x, factors)
    if align_corners and not all(float(factor).is_integer() for factor in factors):
        return resize_to(b, x, sizes, mode, align_corners=True)  # runtimes differ on whether they round the size first
    if all(_resize_agrees(factor, mode) for factor in factors):
        scales = b.vector([1, 1, *factors], FLOAT32)
        return b.emit("Resize", x, None, scales, shape=(*x.shape[:2], *sizes), **_options(mode, align_corners))
    return _resample(b, x, sizes, factors, mode)


def scaled_sizes(b: Builder, x: Value, factors: Sequence[float]) -> Dims:
    """floor(size * factor), in float64."""
    sizes = sliding.spatial_sizes(b, x, len(factors))
    return tuple(_scaled(b, x, axis, size, float(factors[axis - 2])) for axis, size in enumerate(sizes, 2))


def _scaled(b: Builder, x: Value, axis: int, size: Dim, factor: float) -> Dim:
    if factor.is_integer():
        return size * int(factor)
    if sample(size) * factor < 1:
        expect.at_least(b, x, axis, sample(size) + 1)
    result = follows(int(sample(size) * factor), size)
    exact = binary(b, "Mul", b.cast(b.sizes([size]), FLOAT64), factor, FLOAT64)
    b.emit("ConstantOfShape", b.cast(exact, INT64), shape=(result,), dtype=FLOAT32)  # lets `Builder.sizes` measure it
    return result


def _resize_agrees(factor: float, mode: Mode) -> bool:
    if mode in ("nearest", "nearest-exact"):
        return float(factor).is_integer() and c_float(1 / factor).value >= 1 / factor
    # Just above 1, a short axis keeps its size, and runtimes then copy it.
    return float(factor * 16).is_integer() and not 1 < factor < 1.5


def _options(mode: Mode, align_corners: bool) -> dict[str, Any]:
    if mode in ("nearest", "nearest-exact"):
        return {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return {"mode": mode, "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}


def _resample(b: Builder, x: Value, sizes: Sequence[Dim], factors: Sequence[float | None], mode: Mode) -> Value:
    for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        step = _step(b, x.shape[axis], size, factor, mode, sizes)
        taps = _taps(b, b.floats(positions(b, size)), step, mode)
        last = b.sizes([x.shape[axis] - 1])
        parts = []
        for index, weight in taps:
            index = binary(b, "Min", binary(b, "Max", b.cast(index, INT64), 0, INT64), last, INT64)
            part = layout.take(b, b.floats(x), axis, index)
            trailing = (1,) * (x.rank - 1 - axis)
            parts.append(multiply(b, part, layout.reshape(b, weight, (size, *trailing))) if weight else part)
        x = reduce(lambda left, right: add(b, left, right), parts)
    return x


def _step(b: Builder, old: Dim, new: Dim, factor: float | None, mode: Mode, sizes: Sequence[Dim]) -> Value:
    """The distance between output elements, in input elements."""
    ratio = divide(b, b.sizes([old]), b.sizes([new]))
    if factor is None:
        return ratio
    # Some kernels ignore the factor where the rounded size came out the same, or twice as large.
    step = b.scalar(1 / factor)
    if mode == "linear":
        return where(b, compare(b, "Equal", ratio, 1), ratio, step)
    if mode == "nearest" and len(sizes) == 2:
        shortcut = where(
            b, compare(b, "Equal", ratio, 1), ratio, where(b, compare(b, "Equal", ratio, 0.5), ratio, step)
        )
        return where(b, compare(b, "Greater", b.sizes([sum(sizes)]), _SMALL_IMAGE), step, shortcut)
    return step


def _taps(b: Builder, outputs: Value, step: Value, mode: Mode) -> list[tuple[Value, Value | None]]:
    """The input elements that each output reads, before they are clamped, with their weights."""
    if mode == "nearest":
        return [(multiply(b, outputs, step), None)]
    centres = multiply(b, add(b, outputs, 0.5), step)
    if mode == "nearest-exact":
        return [(centres, None)]
    source = subtract(b, centres, 0.5)
    left = b.emit("Floor", source)
    offset = subtract(b, source, left)
    rest = subtract(b, 1, offset)
    if mode == "linear":
        return [(left, rest), (add(b, left, 1), offset)]
    near, far = [_CUBIC_A + 2, -(_CUBIC_A + 3), 0, 1], [_CUBIC_A, -2 * _CUBIC_A, _CUBIC_A, 0]
    curves = [(far, offset), (near, offset), (near, rest), (far, rest)]
    return [(add(b, left, shift), _polynomial(b, *curve)) for shift, curve in enumerate(curves, -1)]


def _polynomial(b: Builder, coefficients: Sequence[float], x: Value) -> Value:
    """The highest power comes first."""
    return reduce(lambda y, number: add(b, multiply(b, y, x), number), coefficients[1:], b.scalar(coefficients[0]))
