"""The sizes at which to try a model whose library states which axes of its inputs may vary."""

from collections.abc import Collection, Mapping, Sequence

from nnconvert._errors import UnsupportedError
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH, Dynamic
from nnconvert._model.tensor import Shape
from nnconvert._runtime.dynamic_axes import Axis, Place, Shapes, SizeProbe, listed_places
from nnconvert._runtime.examples import Examples
from nnconvert._wording import shape_text

# The total is the past and the new tokens together.
PAST_SEQUENCE, TOTAL_SEQUENCE = "past_sequence_length", "total_sequence_length"
_SEQUENCE = "sequence_length"
_BATCHES = (3, 4, 2)  # three rows show padding on either side
_LONG_TEXTS = (131, 133, 43, 45, 25, 27)  # the first are past the windows and position buckets of most models
_SHORT_TEXTS = (9, 11, 13)
_SHORT_TEXT = 64


def sized(port: Port, sizes: Mapping[str, int]) -> Shape:
    return tuple(sizes.get(str(axis), size) for axis, size in zip(port.axes, port.shape, strict=True))


def with_total(sizes: Mapping[str, int]) -> Mapping[str, int]:
    """`sizes` has all named axes."""
    return {**sizes, TOTAL_SEQUENCE: sizes[PAST_SEQUENCE] + sizes[_SEQUENCE]} if TOTAL_SEQUENCE in sizes else sizes


def axis_sizes(ports: Sequence[Port]) -> dict[str, int]:
    return {a: size for port in ports for a, size in zip(port.axes, port.shape, strict=True) if isinstance(a, str)}


class StatedProbe(SizeProbe):
    """Tries only the axes that the ports name. `further` sizes are verified too, and `certain` axes are always free."""

    def __init__(self, examples: Examples, further: Sequence[Mapping[str, int]], certain: Collection[str]) -> None:
        super().__init__(examples)
        self._further, self._certain, self._sizes = further, certain, axis_sizes(examples.ports)
        self._places = {name: _places_of(name, examples.ports) for name in self._sizes}

    def shapes(self, sizes: Mapping[Place, int]) -> Shapes:
        return self._shapes({name: sizes[places[0]] for name, places in self._places.items() if places[0] in sizes})

    def free_axes(self, dynamic: Dynamic) -> list[Axis]:
        if isinstance(dynamic, str):
            wanted = [n for n in self._sizes if dynamic == "auto" or n in self._certain or _is_batch(n)]
            return self._axes([] if dynamic == "none" else wanted, is_listed=False)
        listed = listed_places(self._ports, dynamic)
        axes = self._axes([name for name, places in self._places.items() if set(places) & set(listed)], is_listed=True)
        for axis in dynamic:
            having = [(n, a) for n, a in listed if axis in (a, a - len(self._ports[n].shape))]
            if not any(place in found.places for found in axes for place in having):
                port = self._ports[having[0][0]]
                raise UnsupportedError(
                    f"axis {axis} of {port.name} cannot be dynamic: the model takes {shape_text(port.shape)}, "
                    "and no other size of it. Leave it out of --dynamic."
                )
        return axes

    def trials(self, axes: Sequence[Axis]) -> list[Shapes]:
        free = {axis.name for axis in axes}
        batches = [{}, {axis.name: axis.sizes[0] for axis in axes if axis.name == BATCH}]
        further = [self._shapes({**b, **sizes}) for sizes in self._further if free >= set(sizes) for b in batches]
        return list(dict.fromkeys([*super().trials(axes), *filter(self.output_shapes, further)]))

    def _shapes(self, sizes: Mapping[str, int]) -> Shapes:
        return tuple(sized(port, with_total({**self._sizes, **sizes})) for port in self._ports)

    def _axes(self, names: Sequence[str], is_listed: bool) -> list[Axis]:
        """Those that run at other sizes. The total follows whichever of its terms does."""
        axes: list[Axis] = []
        for name in names:
            taken = {size for axis in axes for size in axis.sizes}
            if name != TOTAL_SEQUENCE and (sizes := self._sizes_for(name, taken, is_listed)):
                axes.append(Axis(name, self._places[name], sizes))
        if TOTAL_SEQUENCE in self._places and any(axis.name in (_SEQUENCE, PAST_SEQUENCE) for axis in axes):
            axes.append(Axis(TOTAL_SEQUENCE, self._places[TOTAL_SEQUENCE], (self._sizes[TOTAL_SEQUENCE],)))
        return axes

    def _sizes_for(self, name: str, taken: set[int], is_listed: bool) -> tuple[int, ...]:
        places = self._places[name]
        if _is_batch(name):
            return self._first(places, _BATCHES if name == BATCH else _BATCHES[1:])
        long, short = ([n for n in sizes if n not in taken] for sizes in (_LONG_TEXTS, _SHORT_TEXTS))
        if name == "samples":
            long, short = [self._sizes[name] * 3 // 2 + 1], [self._sizes[name] * 3 // 5 - 1]
        is_length = name == "samples" or (name.endswith(_SEQUENCE) and self._sizes[name] < _SHORT_TEXT)
        sizes = self._first(places, long) + self._first(places, short) if is_length else ()
        return sizes if len(sizes) == 2 else self._other_sizes(places, taken, is_listed)


def _is_batch(name: str) -> bool:
    return name.endswith(BATCH)


def _places_of(name: str, ports: Sequence[Port]) -> tuple[Place, ...]:
    return tuple((n, position) for n, port in enumerate(ports) for position, a in enumerate(port.axes) if a == name)
