"""ONNX graphs that others made: a file, or what torch's exporter gave."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx import ModelProto

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._formats.onnx.proto import declared_port, read_model, with_small_weights
from nnconvert._forward.forward import Forward, OnnxRequest, ShapeGraph
from nnconvert._forward.onnx_model import OnnxModel, axes_text, check_fit, fits
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Port
from nnconvert._model.inputs import InputSpec, shapes_in
from nnconvert._model.notes import GuessNote
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import listing, shape_text

_GUESSED_SIZE = 32


class OnnxFile(Forward):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.has_own_sizes = all(port["shape"] is not None for port in checkpoint.contents.metadata["inputs"])
        self.onnx_file = None if checkpoint.is_changed else checkpoint.contents.main_file

    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        """The same graph, with its weights gathered in one file."""
        model, dtype = at_shapes(self._read(), shapes_in(request.inputs)), request.dtype
        changes = {
            "--opset": request.opset not in (None, model.opset),
            "--dtype": dtype and any(t.dtype.kind == "float" and t.dtype != dtype for t in model.weights.values()),
            "--module": self._checkpoint.part,
        }
        for option, is_asked in changes.items():
            if is_asked:
                raise UnsupportedError(
                    f"an ONNX model is repacked as it is, here in opset {model.opset}. Leave out {option}."
                )
        return model

    def shape_graph(self, inputs: Sequence[InputSpec] | None) -> ShapeGraph:
        if self._checkpoint.part:
            raise UsageError("an ONNX graph has no sub-modules to follow on their own. Leave out --module.")
        return follow_shapes(self._read(), shapes_in(inputs))

    def _read(self) -> OnnxModel:
        return from_proto(*read_model(self._checkpoint), self._checkpoint.contents.metadata["opset"] or 1)


def from_proto(proto: ModelProto, weights: Mapping[str, Tensor], opset: int) -> OnnxModel:
    """`weights` are the initializers that were taken out of `proto`."""
    stored = {*weights, *(tensor.name for tensor in proto.graph.initializer)}  # old models list these as inputs too
    inputs = [declared_port(value) for value in proto.graph.input if value.name not in stored]
    return OnnxModel(proto, weights, opset, inputs, [declared_port(value) for value in proto.graph.output])


def at_shapes(model: OnnxModel, shapes: Sequence[Shape] | None) -> OnnxModel:
    """The model with the sizes to try it at. Without `shapes` they are guessed."""
    notes = model.notes
    if shapes is None:
        shapes = [tuple(_guess(size, axis) for axis, size in enumerate(port.axes)) for port in model.inputs]
        if not _is_fixed(model):
            guess = " and ".join(map(shape_text, shapes))
            notes = [*notes, GuessNote(f"guessed the input {guess}; --input-shape sets another.")]
    check_fit(model.inputs, shapes, "--input-shape")
    ports = zip(_with_ranks(model, shapes), shapes, strict=True)
    return replace(model, inputs=[port._replace(shape=tuple(shape)) for port, shape in ports], notes=notes)


def follow_shapes(model: OnnxModel, shapes: Sequence[Shape] | None) -> ShapeGraph:
    from nnconvert._frontends.input_shape import lower_or_guess
    from nnconvert._frontends.input_shape.guess import guess_free_axes
    from nnconvert._frontends.onnx import OnnxLowering
    from nnconvert._frontends.onnx.inference import LARGEST_VALUE

    assert isinstance(model.structure, ModelProto)
    if not shapes and (unranked := _unranked(model)):
        raise UsageError(f"the file gives no shape for {listing(unranked)}. Give --input-shape, once for each input.")
    declared = _with_ranks(model, shapes) if shapes and len(shapes) == len(model.inputs) else model.inputs
    lowering = OnnxLowering(*with_small_weights(model.structure, model.weights, LARGEST_VALUE), declared)
    if not shapes and _is_fixed(model):
        shapes = [port.shape for port in declared]
    graph = lower_or_guess(lowering, shapes, lambda: guess_free_axes(lowering, declared)) if declared else lowering([])
    for port in graph.inputs:
        if not fits(port.axes, port.shape):
            graph.notes.append(
                f"The file declares {port.name} as {axes_text(port.axes)}, "
                f"so a runtime would refuse {shape_text(port.shape)}."
            )
    return ShapeGraph(graph, None if _is_fixed(model) else lowering)


def _unranked(model: OnnxModel) -> list[str]:
    """The inputs for which the file does not even say how many axes they have."""
    assert isinstance(model.structure, ModelProto)
    ranked = {value.name for value in model.structure.graph.input if value.type.tensor_type.HasField("shape")}
    return [port.name for port in model.inputs if port.name not in ranked]


def _with_ranks(model: OnnxModel, shapes: Sequence[Shape]) -> list[Port]:
    unranked = _unranked(model)
    return [
        port._replace(axes=(None,) * len(shape)) if port.name in unranked else port
        for port, shape in zip(model.inputs, shapes, strict=True)
    ]


def _is_fixed(model: OnnxModel) -> bool:
    """Whether every size but the batch is."""
    return all(isinstance(axis, int) for port in model.inputs for axis in port.axes[1:])


def _guess(size: int | str | None, axis: int) -> int:
    return size if isinstance(size, int) else _GUESSED_SIZE if axis else 1
