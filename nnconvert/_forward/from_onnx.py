"""ONNX graphs that others made: a file, or what torch's exporter gave."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx import ModelProto

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._formats.onnx.proto import declared_port, read_model
from nnconvert._forward.forward import Forward, OnnxRequest, ShapeGraph
from nnconvert._forward.onnx_model import OnnxModel, check_fit
from nnconvert._forward.onnx_shapes import example_shapes, follow_shapes, is_fixed, with_ranks
from nnconvert._forward.passes.outputs import cut_graph
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Port
from nnconvert._model.inputs import InputSpec, in_order_of, shapes_in
from nnconvert._model.notes import GuessNote
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import shape_text


class OnnxFile(Forward):
    is_onnx = leaves_ports_to_passes = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.has_own_sizes = all(port["shape"] is not None for port in checkpoint.contents.metadata["inputs"])
        self.onnx_file = None if checkpoint.is_changed else checkpoint.contents.main_file

    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        """The same graph, with its weights gathered in one file."""
        if self._checkpoint.part:
            raise UnsupportedError("an ONNX graph has no sub-modules. Leave out --module, and see --take-output.")
        model = self._read()
        shapes = _shapes_for(model, request.inputs)
        if shapes and request.dynamic is not None and len(shapes) == len(model.inputs):  # its pass changes the others
            shapes = list(map(_with_own_sizes, model.inputs, shapes))
        return at_shapes(_with_index_ranges(model), shapes)

    def shape_graph(self, inputs: Sequence[InputSpec] | None, taken: Sequence[str] = ()) -> ShapeGraph:
        if self._checkpoint.part:
            raise UsageError("an ONNX graph has no sub-modules to follow on their own. Leave out --module.")
        model = self._read()
        graph, lowering = follow_shapes(model, _shapes_for(model, inputs))
        return ShapeGraph(cut_graph(graph, taken), lowering)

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
        shapes = example_shapes(model)
        if not is_fixed(model):
            guess = " and ".join(map(shape_text, shapes))
            notes = [*notes, GuessNote(f"guessed the input {guess}; --input-shape sets another.")]
    check_fit(model.inputs, shapes, "--input-shape")
    ports = zip(with_ranks(model, shapes), shapes, strict=True)
    return replace(model, inputs=[port._replace(shape=tuple(shape)) for port, shape in ports], notes=notes)


def _shapes_for(model: OnnxModel, inputs: Sequence[InputSpec] | None) -> list[Shape] | None:
    return shapes_in(in_order_of([port.name for port in model.inputs], inputs or ()))


def _with_own_sizes(port: Port, shape: Shape) -> Shape:
    if len(shape) != len(port.axes):
        return shape
    return tuple(axis if isinstance(axis, int) else size for axis, size in zip(port.axes, shape, strict=True))


def _with_index_ranges(model: OnnxModel) -> OnnxModel:
    """An input that picks rows of a table, as tokens do, is tried on all of its rows."""
    assert isinstance(model.structure, ModelProto)
    sources = {port.name: port.name for port in model.inputs}
    rows: dict[str, int] = {}
    for node in model.structure.graph.node:
        if node.op_type in ("Cast", "Identity", "Reshape") and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in model.weights and node.input[1] in sources:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            name, count = sources[node.input[1]], model.weights[node.input[0]].shape[axis]
            rows[name] = min(rows.get(name, count), count)
    inputs = [
        port._replace(index_range=(0, rows[port.name] - 1)) if port.name in rows else port for port in model.inputs
    ]
    return replace(model, inputs=inputs)
