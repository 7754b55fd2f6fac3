"""Which axes of its inputs a torch model lets vary, and the sizes at which to verify an export of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from nnconvert._errors import UnsupportedError
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH, Dynamic
from nnconvert._model.random_inputs import random_inputs
from nnconvert._model.tensor import Shape
from nnconvert._runtime.examples import Examples, outputs_for
from nnconvert._runtime.recurrent import state_positions, states_of
from nnconvert._wording import shape_text

Place = tuple[int, int]  # an input, and one of its axes
Shapes = tuple[Shape, ...]  # one for each input

# Odd sizes first, since they show most faults. Then the multiples that nets with skip connections need.
_STEPS = (1, 4, 8, 16, 32, 64)
_LARGEST_GROWTH = 64
_MOST_PARTS = 3  # code picks a real and an imaginary part, or a colour, by its index, and ignores any more
_LARGEST_BOUND = 2048
_SPATIAL = ("depth", "height", "width")


class Axis(NamedTuple):
    name: str
    places: tuple[Place, ...]  # these vary together
    sizes: tuple[int, ...]  # others that the model takes


class SizeProbe:
    """Runs the model at other sizes, each once."""

    def __init__(self, examples: Examples) -> None:
        self._examples, self._ports = examples, examples.ports
        self._outputs: dict[Shapes, list[Shape] | None] = {}

    def shapes(self, sizes: Mapping[Place, int]) -> Shapes:
        return tuple(
            tuple(sizes.get((position, axis), size) for axis, size in enumerate(port.shape))
            for position, port in enumerate(self._ports)
        )

    def output_shapes(self, shapes: Shapes) -> list[Shape] | None:
        if shapes not in self._outputs:
            outputs = outputs_for(self._examples.call, random_inputs(self._ports, shapes))
            self._outputs[shapes] = None if outputs is None else [array.shape for array in outputs]
        found, example = self._outputs[shapes], self.shapes({})
        if found and shapes != example and len(found) != len(self.output_shapes(example) or ()):
            return None  # a detector gives tensors of their own for each picture
        return found

    def free_axes(self, dynamic: Dynamic) -> list[Axis]:
        """The batch first. Raises UnsupportedError for a listed axis that the model fixes."""
        if not isinstance(dynamic, str):
            return self.listed_axes(listed_places(self._ports, dynamic))
        batch = self._batch_places() if dynamic != "none" else ()
        others = [place for place in _places(self._ports) if place not in batch] if dynamic == "auto" else []
        return self._find(batch, others, is_listed=False)

    def listed_axes(self, places: Sequence[Place]) -> list[Axis]:
        batch = tuple(place for place in self._batch_places() if place in places)
        axes = self._find(batch, [place for place in places if place not in batch], is_listed=True)
        for position, axis in places:
            if not any((position, axis) in found.places for found in axes):
                port = self._ports[position]
                raise UnsupportedError(
                    f"axis {axis} of {port.name} cannot be dynamic: the model runs at {shape_text(port.shape)}, "
                    "and at no other size of it that was tried. Leave it out of --dynamic."
                )
        return axes

    def trials(self, axes: Sequence[Axis]) -> list[Shapes]:
        """The example, another batch, and two other sizes of the rest; the last of them in that other batch too."""
        batch = [axis for axis in axes if axis.name == BATCH]
        rest = [axis for axis in axes if axis.name != BATCH]
        found = [self.shapes({}), self.shapes(_at(batch, 0))]
        for turn, together in enumerate([rest, [*rest, *batch]] if rest else []):
            shapes = self.shapes(_at(together, turn))
            found += [shapes] if self.output_shapes(shapes) else [self.shapes(_at([axis], turn)) for axis in rest]
        return list(dict.fromkeys(found))

    def output_axes(self, axes: Sequence[Axis]) -> list[tuple[int | str | None, ...]]:
        """For each output's axis: the size that it always had, the input's axis that it always equalled, or None."""
        runs = [(shapes, outputs) for shapes in self.trials(axes) if (outputs := self.output_shapes(shapes))]
        found = []
        for position in range(len(runs[0][1])):
            rank = max(len(outputs[position]) for _, outputs in runs)  # `squeeze` drops a batch of one
            alike = [(shapes, outputs[position]) for shapes, outputs in runs if len(outputs[position]) == rank]
            named = {tuple(s[axis.places[0][0]][axis.places[0][1]] for s, _ in alike): axis.name for axis in axes}
            sizes = zip(*(shape for _, shape in alike), strict=True)
            found.append(tuple(_output_axis(seen, named) for seen in sizes))
        return found

    def past(self, axes: Sequence[Axis], bounds: Mapping[Place, tuple[int, int | None]]) -> Iterator[Shapes]:
        """Sizes that run, just outside those for which an exporter vouches. Code may branch there."""
        for axis in axes:
            lowest, highest = bounds.get(axis.places[0], (1, None))
            above = [_rounded_up(highest + 1, step) for step in _STEPS] if highest and highest < _LARGEST_BOUND else []
            below = [(lowest - 1) // step * step for step in _STEPS] if lowest > 2 else []
            for sizes in (above, below):
                yield from (self.shapes(dict.fromkeys(axis.places, size)) for size in self._first(axis.places, sizes))

    def _batch_places(self) -> tuple[Place, ...]:
        """The first axes of the inputs that start like the first. A recurrent state has its batch second."""
        ports = self._ports
        states = [n for n in state_positions([port.name for port in ports]) if len(ports[n].shape) == 3]
        for axis in (0, 1) if states and any(states_of(self._examples.call.module)) else ():
            size = ports[states[0]].shape[1]
            places = tuple(
                p for p in _places(ports) if p[1] == (1 if p[0] in states else axis) and self._size(p) == size
            )
            if (0, axis) in places and self._first(places, [size + 1]):
                return places
        return tuple((n, 0) for n, port in enumerate(ports) if port.shape and port.shape[:1] == ports[0].shape[:1])

    def _find(self, batch: tuple[Place, ...], others: Sequence[Place], is_listed: bool) -> list[Axis]:
        """An axis that cannot vary alone may do so with its like in other inputs, or with all others of its size."""
        batch_sizes = self._first(batch, [self._size(batch[0]) + 1, self._size(batch[0]) - 1]) if batch else ()
        found: dict[tuple[Place, ...], tuple[int, ...]] = {}
        for grouping in (lambda place: place, lambda place: (place[1], self._size(place)), self._size):
            groups: dict[object, tuple[Place, ...]] = {}
            for place in others:
                if not any(place in places for places in found):
                    groups[grouping(place)] = (*groups.get(grouping(place), ()), place)
            for places in groups.values():
                if sizes := self._other_sizes(places, {n for used in found.values() for n in used}, is_listed):
                    found[places] = sizes
        axes = [Axis(BATCH, batch, batch_sizes)] if batch_sizes else []
        for places, sizes in sorted(found.items()):
            name = _name(self._ports, places, found)
            is_taken = any(axis.name == name for axis in axes)
            axes.append(
                Axis(f"{self._ports[places[0][0]].name}_{name}{places[0][1]}" if is_taken else name, places, sizes)
            )
        return axes

    def _other_sizes(self, places: tuple[Place, ...], taken: set[int], is_listed: bool) -> tuple[int, ...]:
        """Two, and far from the example: a Linear after a pool takes a few neighbours, and broadcasting takes 1.

        None of those that other axes have `taken`, so that an export which confuses two axes shows it.
        """

        def untaken(start: int, step: int) -> int:
            return next(n for n in count(start, step) if n not in taken)

        size = self._size(places[0])
        grown, shrunk = size + min(max(size // 2, 2), _LARGEST_GROWTH), size * 3 // 5
        larger = [untaken(grown | 1, 2), *(untaken(_rounded_up(grown, step), step) for step in _STEPS[1:]), 2 * size]
        multiples = [untaken(shrunk // step * step, -step) for step in _STEPS[1:]]
        smaller = [untaken((shrunk - 1) | 1, -2), *multiples, size // 2]
        above = self._first(places, larger)
        below = self._first(places, [n for n in smaller if n > 1])
        if len(sizes := above + below) == 1:
            sizes += self._first(places, [n for n in (*larger, 3 * size, *smaller, size // 4) if n not in (*sizes, 1)])
        if is_listed:
            return sizes or self._first(places, [size + 1, size - 1])
        if len(sizes) < 2:
            return ()
        changed = self.shapes(dict.fromkeys(places, sizes[0]))
        is_indexed = size <= _MOST_PARTS and self.output_shapes(changed) == self.output_shapes(self.shapes({}))
        return () if is_indexed else sizes

    def _first(self, places: tuple[Place, ...], sizes: Iterable[int]) -> tuple[int, ...]:
        for size in sizes:
            if 0 < size != self._size(places[0]) and self.output_shapes(self.shapes(dict.fromkeys(places, size))):
                return (size,)
        return ()

    def _size(self, place: Place) -> int:
        return self._ports[place[0]].shape[place[1]]


def _output_axis(seen: tuple[int, ...], named: Mapping[tuple[int, ...], str]) -> int | str | None:
    """One size proves nothing if a dynamic axis had it too in all those runs, as a batch does after `squeeze`."""
    if len(set(seen)) > 1:
        return named.get(seen)
    return None if seen in named else seen[0]


def _at(axes: Sequence[Axis], turn: int) -> dict[Place, int]:
    return {place: axis.sizes[turn % len(axis.sizes)] for axis in axes for place in axis.places}


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _places(ports: Sequence[Port]) -> list[Place]:
    return [(position, axis) for position, port in enumerate(ports) for axis in range(len(port.shape))]


def listed_places(ports: Sequence[Port], axes: Sequence[int]) -> list[Place]:
    ranks = [len(port.shape) for port in ports]
    for axis in axes:
        if not -max(ranks) <= axis < max(ranks):
            raise UnsupportedError(f"no input has an axis {axis}. They count from 0; change --dynamic.")
    return [(n, axis) for n, axis in _places(ports) if axis in axes or axis - ranks[n] in axes]


def _name(ports: Sequence[Port], places: tuple[Place, ...], found: Iterable[tuple[Place, ...]]) -> str:
    position, axis = places[0]
    port, free = ports[position], sorted(a for group in found for n, a in group if n == position and a)
    if sum(n == position for n, _ in places) > 1 and len(port.shape) > 3:
        return "size"
    if len(port.shape) > 3 and axis > 1 and free[0] > 1:
        return _SPATIAL[max(axis - len(port.shape), -3)]
    if len(port.shape) > 2 and len(free) > 1 and axis in free[-2:]:  # the channels are last, or there are none
        return _SPATIAL[1 + free[-2:].index(axis)]
    return "length" if port.dtype.kind == "float" else "sequence_length"
