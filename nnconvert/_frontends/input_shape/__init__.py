"""Lowers a model at the input shapes that were typed or declared, or at ones worked out from its layers."""

from collections.abc import Callable, Sequence
from functools import partial

from nnconvert._errors import UsageError, blaming
from nnconvert._frontends.input_shape.fitting import fitting_sizes, fitting_text
from nnconvert._frontends.input_shape.guess import attempt, declared_shapes, guess, guess_declared
from nnconvert._frontends.input_shape.hints import cached_shapes
from nnconvert._frontends.input_shape.probing import Lowering, shapes_of
from nnconvert._frontends.lower import lower
from nnconvert._layers.errors import ShapeError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Graph
from nnconvert._model.notes import GuessNote
from nnconvert._model.tensor import Shape
from nnconvert._wording import shape_text


def lower_with_guess(checkpoint: Checkpoint, input_shapes: Sequence[Shape] | None, *, opset: int = 20) -> Graph:
    """A guess is said to be one in the graph's notes. A misfit names its layer, and a shape that would fit."""
    lowering = partial(lower, checkpoint, opset=opset)
    with blaming(checkpoint.path):
        if declared := checkpoint.module.inputs:
            shapes = input_shapes or declared_shapes(declared)
            return lower_or_guess(lowering, shapes, lambda: guess_declared(lowering, declared))
        graph = lower_or_guess(lowering, input_shapes, lambda: guess(lowering, cached_shapes(checkpoint)))
    batched = None if _has_batch(graph) else _with_batch(lowering, shapes_of(graph))
    if batched and _has_batch(batched):
        note = f"The input is taken as one sample with no batch axis. For batches: {_options(batched)}"
        graph.notes.insert(0, GuessNote(note))
    return graph


def lower_or_guess(
    lowering: Lowering, input_shapes: Sequence[Shape] | None, find_fit: Callable[[], Graph | None]
) -> Graph:
    if input_shapes:
        try:
            return lowering(input_shapes)
        except ShapeError as error:
            error.args = (f"{error.args[0]}\n{_advice(lowering, input_shapes, find_fit)}",)
            raise
    graph = find_fit()
    if graph is None:
        raise UsageError(
            "the input shape cannot be worked out from the layers. "
            "Give it with its batch axis, once for each input: --input-shape 1,3,224,224"
        )
    shapes = " and ".join(map(shape_text, shapes_of(graph)))
    note = f"The input shape {shapes} is a guess{_others(lowering, graph)}. --input-shape sets it."
    graph.notes.insert(0, GuessNote(note))
    return graph


def _advice(lowering: Lowering, typed: Sequence[Shape], find_fit: Callable[[], Graph | None]) -> str:
    if graph := _with_batch(lowering, typed):
        return f"The batch axis is missing: give {_options(graph)}."
    if graph := find_fit():
        return f"{_options(graph)} would fit{_others(lowering, graph)}."
    return "Give an --input-shape that fits, with its batch axis, once for each input."


def _has_batch(graph: Graph) -> bool:
    return "batch" in graph.inputs[0].axes


def _with_batch(lowering: Lowering, shapes: Sequence[Shape]) -> Graph | None:
    return attempt(lowering, tuple((1, *shape) for shape in shapes))


def _options(graph: Graph) -> str:
    return " ".join(f"--input-shape {','.join(map(str, shape))}" for shape in shapes_of(graph))


def _others(lowering: Lowering, graph: Graph) -> str:
    found = fitting_sizes(lowering, graph)
    return f" (sizes that fit: {fitting_text(found, len(graph.inputs))})" if found else ""
