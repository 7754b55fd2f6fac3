"""Lowers a model at trial shapes, and remembers what came of each."""

from collections.abc import Callable, Collection, Sequence

from nnconvert._errors import LimitError
from nnconvert._layers.errors import ShapeError
from nnconvert._model.graph import Graph
from nnconvert._model.tensor import Shape

Shapes = tuple[Shape, ...]  # one for each input
Axes = Collection[tuple[int, int]]  # each an input and one of its axes
Lowering = Callable[[Sequence[Shape]], Graph]

# A search gives up once it has lowered this many layers, which takes a few seconds.
_LAYER_BUDGET = 40_000
_LAYERS_FOR_A_START = 10
_NODES_OF_A_LAYER = 4  # a layer that splits its input makes as many as the trial size


class OutOfTrialsError(Exception):
    pass


class Trials:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self._misfits: dict[Shapes, ShapeError | None] = {}
        self._budget = _LAYER_BUDGET

    def misfit(self, shapes: Shapes) -> ShapeError | None:
        if shapes not in self._misfits:
            if self._budget < 0:
                raise OutOfTrialsError
            try:
                graph = self._lowering(shapes)
                layers, nodes = len(graph.layers), len(graph.nodes)
                self._misfits[shapes] = None
            except ShapeError as error:
                layers, nodes = error.layers_passed, error.nodes_made
                self._misfits[shapes] = error.with_traceback(None)
            except LimitError:  # of our trial's making, as where a layer splits along a trial size
                raise OutOfTrialsError from None
            self._budget -= _LAYERS_FOR_A_START + max(layers, nodes // _NODES_OF_A_LAYER)
        return self._misfits[shapes]


def resized(shapes: Shapes, axes: Axes, size: int) -> Shapes:
    return tuple(
        tuple(size if (index, axis) in axes else old for axis, old in enumerate(shape))
        for index, shape in enumerate(shapes)
    )


def shapes_of(graph: Graph) -> Shapes:
    return tuple(port.shape for port in graph.inputs)
