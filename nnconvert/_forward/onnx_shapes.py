"""The shapes in an ONNX graph that others made."""

from collections.abc import Sequence
from contextlib import suppress

from onnx import ModelProto

from nnconvert._errors import NnconvertError, UsageError
from nnconvert._formats.onnx.proto import with_small_weights
from nnconvert._forward.forward import ShapeGraph
from nnconvert._forward.onnx_model import OnnxModel, axes_text, fits
from nnconvert._frontends.input_shape import lower_or_guess
from nnconvert._frontends.input_shape.guess import guess_free_axes, usual_shapes
from nnconvert._frontends.input_shape.probing import Lowering, Shapes, shapes_of
from nnconvert._model.graph import Port
from nnconvert._model.tensor import Shape
from nnconvert._wording import listing, shape_text


def follow_shapes(model: OnnxModel, shapes: Sequence[Shape] | None) -> ShapeGraph:
    if not shapes and (unranked := _unranked(model)):
        raise UsageError(f"the file gives no shape for {listing(unranked)}. Give --input-shape, once for each input.")
    declared = with_ranks(model, shapes) if shapes and len(shapes) == len(model.inputs) else model.inputs
    lowering = _lowering(model, declared)
    if not shapes and is_fixed(model):
        shapes = [port.shape for port in declared]
    graph = lower_or_guess(lowering, shapes, lambda: guess_free_axes(lowering, declared)) if declared else lowering([])
    for port in graph.inputs:
        if not fits(port.axes, port.shape):
            graph.notes.append(
                f"The file declares {port.name} as {axes_text(port.axes)}, "
                f"so a runtime would refuse {shape_text(port.shape)}."
            )
    return ShapeGraph(graph, None if is_fixed(model) else lowering)


def example_shapes(model: OnnxModel) -> Shapes:
    """The input shapes that `follow_shapes` guesses, or the usual ones where the graph cannot be followed."""
    if not is_fixed(model):
        with suppress(NnconvertError):
            if graph := guess_free_axes(_lowering(model, model.inputs), model.inputs):
                return shapes_of(graph)
    return usual_shapes(model.inputs)


def _lowering(model: OnnxModel, declared: Sequence[Port]) -> Lowering:
    from nnconvert._frontends.onnx import OnnxLowering
    from nnconvert._frontends.onnx.inference import LARGEST_VALUE

    assert isinstance(model.structure, ModelProto)
    return OnnxLowering(*with_small_weights(model.structure, model.weights, LARGEST_VALUE), declared)


def _unranked(model: OnnxModel) -> list[str]:
    """The inputs for which the file does not even say how many axes they have."""
    assert isinstance(model.structure, ModelProto)
    ranked = {value.name for value in model.structure.graph.input if value.type.tensor_type.HasField("shape")}
    return [port.name for port in model.inputs if port.name not in ranked]


def with_ranks(model: OnnxModel, shapes: Sequence[Shape]) -> list[Port]:
    unranked = _unranked(model)
    return [
        port._replace(axes=(None,) * len(shape)) if port.name in unranked else port
        for port, shape in zip(model.inputs, shapes, strict=True)
    ]


def is_fixed(model: OnnxModel) -> bool:
    """Whether every size but the batch is."""
    return all(isinstance(axis, int) for port in model.inputs for axis in port.axes[1:])
