"""The direct export: a forward pass that the file's stored layers determine."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from nnconvert._forward.forward import DEFAULT_OPSET, Forward, OnnxRequest, ShapeGraph, TorchModel
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import lower
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.inputs import InputSpec, shapes_in
from nnconvert._model.notes import GuessNote

if TYPE_CHECKING:
    from nnconvert._runtime.runner import Runner


class StoredLayers(Forward):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        opset, dtype = request.opset or DEFAULT_OPSET, request.dtype or FLOAT32
        graph = lower_with_guess(self._checkpoint, shapes_in(request.inputs), opset=opset, dtype=dtype)
        layers: dict[str, tuple[str, ...]] = {}
        for layer in graph.layers:
            name = layer.name if layer.name not in layers else f"{layer.name}#{len(layers)}"
            layers[name] = tuple(port.name for port in layer.outputs)
        return OnnxModel(graph, graph.constants, opset, graph.inputs, graph.outputs, layers, list(graph.notes))

    def shape_graph(self, inputs: Sequence[InputSpec] | None) -> ShapeGraph:
        graph = lower_with_guess(self._checkpoint, shapes_in(inputs))
        graph.notes = [note for note in graph.notes if isinstance(note, GuessNote)]  # the rest are about an export
        return ShapeGraph(graph, partial(lower, self._checkpoint))

    def torch_model(self, inputs: Sequence[InputSpec] | None) -> TorchModel | None:
        graph = lower_with_guess(self._checkpoint, shapes_in(inputs))
        reference = self.reference_model()
        if reference is None or reference.module is None:
            return None
        from nnconvert._runtime.examples import find_examples

        specs = [InputSpec(None, port.shape, port.dtype) for port in graph.inputs]
        return TorchModel(reference.module, find_examples(reference.module, specs), graph, [])

    def reference_model(self) -> "Runner | None":
        from nnconvert._runtime.runner import own_framework

        return own_framework(self._checkpoint)
