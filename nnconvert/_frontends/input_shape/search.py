"""Finds input shapes that fit, by changing what each ShapeError points to."""

import math
from collections.abc import Iterator, Sequence

from nnconvert._frontends.input_shape.probing import Lowering, OutOfTrialsError, Shapes, Trials, resized
from nnconvert._layers.errors import ShapeError
from nnconvert._model.tensor import Shape

# With a batch of 1, some layers cannot tell whether there is a batch axis.
TRIAL_BATCH = 2
# By rank, the size to try first on each axis but the batch.
USUAL_SIZES = {2: 16, 3: 128, 4: 224, 5: 32}
_ROUND_SIZES = (256, 512, 1024, 192, 240)
_LARGEST_SIZE = 1 << 20
_MOST_INPUTS = 16
_MOST_CHANGES = 40
_NEIGHBOURS = 8

AxisList = Sequence[tuple[int, int]]


def find_shapes(lowering: Lowering, start: Shapes) -> Shapes | None:
    try:
        return _Search(lowering).explore(start, 0)
    except OutOfTrialsError:
        return None


def usual_shape(rank: int) -> Shape:
    return (TRIAL_BATCH, *[USUAL_SIZES[rank]] * (rank - 1))


class _Search:
    """Depth first, with the likeliest change first."""

    def __init__(self, lowering: Lowering) -> None:
        self.trials = Trials(lowering)
        self.seen: set[Shapes] = set()

    def explore(self, shapes: Shapes, depth: int) -> Shapes | None:
        self.seen.add(shapes)
        error = self.trials.misfit(shapes)
        if error is None:
            return shapes
        for changed in self._changes(shapes, error) if depth < _MOST_CHANGES else ():
            if changed in self.seen:
                continue
            after = self.trials.misfit(changed)
            has_helped = after is None or after.args != error.args
            if has_helped and (found := self.explore(changed, depth + 1)):
                return found
        return None

    def _changes(self, shapes: Shapes, error: ShapeError) -> Iterator[Shapes]:
        wanted = error.wanted
        if wanted.inputs is not None:
            if len(shapes) < (_MOST_INPUTS if wanted.inputs > 1 else 2):
                yield (*shapes, shapes[-1])
        elif wanted.ranks:
            for rank in wanted.ranks:
                yield from _with_more_axes(shapes, rank - len(error.shape))
        elif wanted.input_axes and all(axis == 0 for _, axis in wanted.input_axes):
            yield from _with_more_axes(shapes, 1)  # the layer took the input for one without a batch axis
        else:
            axes = [(index, axis) for index, axis in wanted.input_axes if axis] or _unsettled_axes(shapes)
            for chosen in filter(None, (axes, _with_twins(shapes, axes))):
                yield from self._with_other_sizes(shapes, chosen, error)
            # Where two branches disagree, the other one may be the one that can give way.
            asking = [(index, axis) for index, axis in _unsettled_axes(shapes) if shapes[index][axis] == wanted.size]
            yield from (resized(shapes, [axis], wanted.found) for axis in asking if wanted.found)
            yield from _with_more_axes(shapes, 1)

    def _with_other_sizes(self, shapes: Shapes, axes: AxisList, error: ShapeError) -> Iterator[Shapes]:
        wanted = error.wanted
        size = max(shapes[index][axis] for index, axis in axes)
        if wanted.multiple_of and wanted.axis is not None:
            yield resized(shapes, axes, math.lcm(size, wanted.multiple_of))
        elif wanted.too_small:
            if size < _LARGEST_SIZE:
                yield resized(shapes, axes, 1 << size.bit_length())
        elif _shortfall(error, shapes) is not None:
            if wanted.size and wanted.found == size and len(axes) == 1:
                yield resized(shapes, axes, wanted.size)
            yield from self._solutions(shapes, axes, error)
        if size in USUAL_SIZES.values():
            # Branches that meet again often agree only where every stride divides the size.
            rounder = (resized(shapes, _unsettled_axes(shapes), size) for size in _ROUND_SIZES)
            yield from (changed for changed in rounder if self._miss(changed, error) == 0)

    def _solutions(self, shapes: Shapes, axes: AxisList, goal: ShapeError) -> Iterator[Shapes]:
        """Shapes that get past `goal`: with one size for all `axes`, and then ever less square."""
        size, fits = self._bisect(shapes, axes, goal)
        if fits:
            yield resized(shapes, axes, size)
        if len(axes) == 1:
            return
        square, last_miss = resized(shapes, axes, max(size, 1)), None
        for smaller in range(size, 0, -1):
            for axis in axes:
                narrowed = resized(square, [axis], smaller)
                miss = self._miss(narrowed, goal)
                if miss not in (None, last_miss, math.inf):
                    yield from self._solutions(narrowed, [other for other in axes if other != axis], goal)
            last_miss = miss

    def _bisect(self, shapes: Shapes, axes: AxisList, goal: ShapeError) -> tuple[int, bool]:
        """The size with most factors of 2 that gets past `goal`, or else the largest that is too small for it."""
        low, high, last_miss = 0, _LARGEST_SIZE + 1, None
        while high - low > 1:
            middle = _roundest_between(low, high) if high <= _LARGEST_SIZE else min(max(2 * low, 256), high - 1)
            misses = ((n, self._miss(resized(shapes, axes, n), goal)) for n in range(middle, high)[:_NEIGHBOURS])
            size, miss = next(((n, miss) for n, miss in misses if miss is not None), (middle, None))
            if miss == 0:
                return size, True
            if high > _LARGEST_SIZE and miss == last_miss != math.inf:  # these axes make no difference
                return 0, False
            last_miss = miss
            low, high = (size, high) if miss and miss > 0 else (low, middle)
        return low, False

    def _miss(self, shapes: Shapes, goal: ShapeError) -> float | None:
        """By how much `shapes` fall short of `goal`: 0 if they get past it, and None if they fail in another way."""
        error = self.trials.misfit(shapes)
        if error is None or error.layers_passed > goal.layers_passed:
            return 0
        if error.wanted.too_small:
            return math.inf
        if error.layers_passed < goal.layers_passed:
            return None
        return _shortfall(error, shapes) if error.wanted.axis == goal.wanted.axis else 0


def _shortfall(error: ShapeError, shapes: Shapes) -> int | None:
    """A reshape that asks for a multiple of so many elements most likely means so many for each sample."""
    wanted = error.wanted
    size = wanted.size
    if not size and wanted.multiple_of and wanted.axis is None:
        size = wanted.multiple_of * shapes[0][0]
    return size - wanted.found if size and wanted.found is not None else None


def _unsettled_axes(shapes: Shapes) -> AxisList:
    untouched = {*USUAL_SIZES.values(), *_ROUND_SIZES}
    axes = [(index, axis) for index, shape in enumerate(shapes) for axis in range(1, len(shape))]
    return [(index, axis) for index, axis in axes if shapes[index][axis] in untouched]


def _with_twins(shapes: Shapes, axes: AxisList) -> AxisList:
    """Also the same axes of other inputs of the same shape, which may have to stay alike."""
    return sorted({(twin, axis) for index, axis in axes for twin, shape in enumerate(shapes) if shape == shapes[index]})


def _with_more_axes(shapes: Shapes, count: int) -> Iterator[Shapes]:
    """Each input in turn, since an error does not tell which one it came from."""
    for index, shape in enumerate(shapes):
        if len(shape) + count in USUAL_SIZES:
            yield (*shapes[:index], usual_shape(len(shape) + count), *shapes[index + 1 :])


def _roundest_between(low: int, high: int) -> int:
    """The number with most factors of 2 that lies strictly between."""
    shift = (low ^ (high - 1)).bit_length() - 1
    return (high - 1) >> shift << shift
