"""The other input sizes that a model takes, found by probing around one that fits."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from nnconvert._errors import NnconvertError
from nnconvert._frontends.input_shape.probing import Axes, Lowering, resized, shapes_of
from nnconvert._layers.receptive_field import trace
from nnconvert._model.graph import Graph

# Multiples of the usual total strides, then of odd ones too. A model that takes so much more has no upper limit.
_FAR = 3 * 1024
_FURTHER = _FAR * 3 * 5 * 7
_OFFSETS = (1, 2, 3, 4, 8, 16, 32)


@dataclass(frozen=True)
class FittingSizes:
    """Every `step`-th size from `smallest` to `largest` (None for no limit) fits, given to all `axes` at once."""

    axes: tuple[tuple[int, int], ...]  # each an input and one of its axes
    smallest: int
    largest: int | None
    step: int = 1

    def __str__(self) -> str:
        if self.largest is not None:
            return str(self.smallest) if self.smallest == self.largest else f"{self.smallest}-{self.largest}"
        if self.step == 1:
            return f"{self.smallest} and up"
        return f"{self.smallest}, {self.smallest + self.step}, {self.smallest + 2 * self.step}, ..."


def fitting_sizes(lowering: Lowering, graph: Graph) -> list[FittingSizes]:
    """The sizes that fit on the spatial and sequence axes. Those of one size vary together, as in a square image."""
    by_size: dict[int, list[tuple[int, int]]] = {}
    spatial, _ = trace(graph)
    for index, port in enumerate(graph.inputs):
        for axis, (size, declared) in enumerate(zip(port.shape, port.axes, strict=False)):
            is_spatial = axis in spatial and len(port.shape) > max(spatial)
            is_batch = axis == (port.axes.index("batch") if "batch" in port.axes else 0)
            if not is_batch and (is_spatial or isinstance(declared, str)):
                by_size.setdefault(size, []).append((index, axis))
    return [_around(size, tuple(axes), _tester(lowering, graph, axes)) for size, axes in by_size.items()]


def fitting_text(found: list[FittingSizes], input_count: int) -> str:
    """'30-33 on axes 2, 3'."""

    def place(axes: tuple[tuple[int, int], ...]) -> str:
        numbers = sorted({str(axis) for _, axis in axes})
        inputs = sorted({f"input{index}" for index, _ in axes})
        owner = f" of {', '.join(inputs)}" if len(inputs) < input_count else ""
        return f"{'axis' if len(numbers) == 1 else 'axes'} {', '.join(numbers)}{owner}"

    return "; ".join(f"{sizes} on {place(sizes.axes)}" for sizes in found)


def _tester(lowering: Lowering, graph: Graph, axes: Axes) -> Callable[[int], bool]:
    """A size that only fits by spilling into the batch axis does not count."""
    batch = graph.outputs[0].shape[:1] if graph.outputs else ()
    keeps_batch = batch == graph.inputs[0].shape[:1]

    def fits(size: int) -> bool:
        try:
            other = lowering(resized(shapes_of(graph), axes, size))
        except NnconvertError:
            return False
        return not keeps_batch or other.outputs[0].shape[:1] == batch

    return fits


def _around(size: int, axes: tuple[tuple[int, int], ...], fits: Callable[[int], bool]) -> FittingSizes:
    far = next((gap for gap in (_FAR, _FURTHER) if fits(size + gap)), None)
    largest = None if far else _largest(size, fits)
    step = _step(size, far, fits) if far else 1
    if largest and size > 1 and not fits(size - 1):  # a bisection would jump that gap
        return FittingSizes(axes, size, largest)
    smaller = range((size - 1) % step + 1, size + 1, step)
    return FittingSizes(axes, smaller[bisect_left(smaller[:-1], True, key=fits)], largest, step)


def _largest(size: int, fits: Callable[[int], bool]) -> int:
    gap = 1
    while gap < _FAR and fits(size + gap):
        gap *= 2
    untried = range(size + gap // 2 + 1, size + gap)
    return untried.start + bisect_left(untried, True, key=lambda n: not fits(n)) - 1


def _step(size: int, far: int, fits: Callable[[int], bool]) -> int:
    if all(fits(size + offset) for offset in _OFFSETS):
        return 1
    divisors = (step for step in range(2, far) if far % step == 0)
    return next((step for step in divisors if all(fits(size + step * n) for n in (1, 2, 3))), far)
