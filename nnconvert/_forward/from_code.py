"""The route for a forward pass that is code: the user's model, or the file's own, exported by torch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from nnconvert._errors import UnsupportedError
from nnconvert._formats.onnx.proto import take_weights
from nnconvert._forward.architectures import match_architecture
from nnconvert._forward.forward import DEFAULT_OPSET, Forward, OnnxRequest, ShapeGraph, TorchModel
from nnconvert._forward.from_onnx import at_shapes, follow_shapes, from_proto
from nnconvert._forward.onnx_model import BATCH, OnnxModel, axes_text, temporary_file
from nnconvert._forward.user_model import UserModel
from nnconvert._forward.verify import verify
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import FLOAT16
from nnconvert._model.inputs import InputHint, InputSpec, shapes_in, unnamed
from nnconvert._model.notes import FixedSizeNote, GuessNote
from nnconvert._model.tensor import Shape
from nnconvert._runtime import torch_export
from nnconvert._runtime.examples import Examples, find_examples
from nnconvert._runtime.prepare import has_python_modules, prepared
from nnconvert._runtime.runner import Runner, torch_runner
from nnconvert._runtime.trusted import FlatProgram
from nnconvert._wording import shape_text


class CodeForward(Forward):
    def __init__(self, checkpoint: Checkpoint, given: UserModel) -> None:
        self.has_own_sizes = isinstance(given.module, FlatProgram)
        self._module = given.module if self.has_own_sizes else prepared(given.module)
        self._notes, self._hints = given.notes, list(given.hints)
        if architecture := match_architecture(checkpoint.tensors):
            self._hints.append(InputHint(architecture.model, (InputSpec(None, architecture.input_shape),)))

    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        module, inputs, notes = self._module, request.inputs, list(self._notes)
        opset, half = request.opset or DEFAULT_OPSET, request.dtype == FLOAT16
        if isinstance(module, FlatProgram):
            inputs = inputs or unnamed(module.saved_shapes)
        if isinstance(module, FlatProgram) and module.was_float32:
            exported = torch_export.export_program(module.program, opset, half)
            return self._verified(_onnx_model(exported, opset, shapes_in(inputs), notes, 1), request)
        examples = find_examples(module, inputs, self._hints)
        shapes = [tuple(tensor.shape) for tensor in examples.tensors]
        if inputs is None:
            notes.append(GuessNote(f"guessed the input {shape_text(shapes[0])}; --input-shape sets another."))

        def exported_for(given: Examples) -> OnnxModel:
            exported = torch_export.export_module(module, given, opset, half)
            return self._verified(_onnx_model(exported, opset, shapes, notes, given.highest_index), request)

        if examples.has_free_batch:
            with suppress(UnsupportedError):  # torch may have baked in a size that it calls dynamic
                return exported_for(examples)
        return exported_for(examples._replace(has_free_batch=False))

    def shape_graph(self, inputs: Sequence[InputSpec] | None) -> ShapeGraph:
        model = self.onnx_model(OnnxRequest(inputs, verify=False))
        return follow_shapes(model, [port.shape for port in model.inputs])

    def torch_model(self, inputs: Sequence[InputSpec] | None) -> TorchModel | None:
        if self.has_own_sizes or not has_python_modules(self._module):
            return None
        return TorchModel(self._module, find_examples(self._module, inputs, self._hints), None, self._notes)

    def reference_model(self) -> Runner:
        return torch_runner(self._module)

    def _verified(self, model: OnnxModel, request: OnnxRequest) -> OnnxModel:
        """torch's exporter can be silently wrong, so even a model that is only run is compared first."""
        if not request.verify:
            return model
        with temporary_file(model) as path:
            return verify(model, path, self.reference_model, request.device, request.dtype == FLOAT16)


def _onnx_model(
    exported: torch_export.Exported, opset: int, shapes: Sequence[Shape] | None, notes: list[str], highest_index: int
) -> OnnxModel:
    model = from_proto(exported.proto, take_weights(exported.proto), opset)
    inputs = [
        port._replace(index_range=(0, highest_index)) if port.dtype.kind == "int" else port for port in model.inputs
    ]
    if inputs and BATCH not in inputs[0].axes:
        notes = [*notes, FixedSizeNote(f"the model fixes its input at {axes_text(inputs[0].axes)}, batch included.")]
    return at_shapes(replace(model, inputs=inputs, layers=exported.layers, notes=notes), shapes)
