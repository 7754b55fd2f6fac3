"""The route for a forward pass that is code: the user's model, or the file's own, exported by torch."""

from collections.abc import Sequence
from dataclasses import replace

from nnconvert._errors import UsageError
from nnconvert._forward.architectures import match_architecture
from nnconvert._forward.built_model import UserModel
from nnconvert._forward.forward import Forward, OnnxRequest, ShapeGraph, TorchModel
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.onnx_model import OnnxModel, axes_text
from nnconvert._forward.onnx_shapes import follow_shapes
from nnconvert._forward.torch_attempts import Signature, export_with_torch
from nnconvert._forward.verify import unproved
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.inputs import BATCH, InputHint, InputSpec
from nnconvert._model.notes import FixedSizeNote, GuessNote
from nnconvert._runtime.behaviour import Behaviour, examine, global_tensors
from nnconvert._runtime.call import Call
from nnconvert._runtime.dynamic_axes import SizeProbe
from nnconvert._runtime.examples import Examples, find_examples
from nnconvert._runtime.prepare import has_python_modules, prepared
from nnconvert._runtime.runner import Runner, torch_runner
from nnconvert._runtime.trusted import FlatProgram
from nnconvert._wording import listing, plural, shape_text

_RANDOM = "the model draws random numbers, as sampling does, or dropout in training mode"


class CodeForward(Forward):
    def __init__(self, checkpoint: Checkpoint, given: UserModel, code: ModelCode) -> None:
        self.has_own_sizes, self.origin = isinstance(given.module, FlatProgram), given.origin
        self._call = Call(given.module if self.has_own_sizes else prepared(given.module), code.method or "forward")
        self._given, self._keeps_own_names = given, code.code is not None or code.module is not None
        self._globals = global_tensors(self._call.module)
        self._hints = list(given.hints)
        if architecture := match_architecture(checkpoint.tensors):
            self._hints.append(InputHint(architecture.model, (InputSpec(None, architecture.input_shape),)))

    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        for spec in request.inputs or ():
            if spec.dtype and spec.dtype.kind == "float" and spec.dtype not in (FLOAT32, request.dtype):
                raise UsageError(f"a model's float inputs have the dtype that it computes in, not {spec.dtype}.")
        examples, notes = self._examples(request.inputs)
        self._call = replace(examples.call, taken=tuple(request.take_outputs))
        examples = examples._replace(call=self._call)
        behaviour = examine(examples, self._globals)
        signature = self._signature(examples, behaviour.output_names, request)
        model = self._exported(examples, behaviour, signature, request)
        if request.dynamic != "none" and model.inputs and BATCH not in model.inputs[0].axes:
            fixed = f"the model fixes its input at {axes_text(model.inputs[0].axes)}, batch included."
            is_all_fixed = all(isinstance(axis, int) for axis in model.inputs[0].axes)
            notes.append(
                FixedSizeNote(fixed if is_all_fixed else f"the model fixes its batch at {model.inputs[0].axes[0]}.")
            )
        if behaviour.left_out:
            kinds = listing(behaviour.left_out)
            notes.append(f"only tensors become outputs, so the {kinds} that it returns is left out.")
        doubts = [*self._given.doubts, *examples.doubts, *behaviour.doubts, *([_RANDOM] if behaviour.is_random else [])]
        return unproved(replace(model, notes=[*notes, *model.notes]), doubts)

    def shape_graph(self, inputs: Sequence[InputSpec] | None, taken: Sequence[str] = ()) -> ShapeGraph:
        request = OnnxRequest(inputs, verify=False, dynamic=None if self.has_own_sizes else "none", take_outputs=taken)
        model = self.onnx_model(request)
        graph = follow_shapes(model, [port.shape for port in model.inputs]).graph
        owners = {value: name for name, values in model.layers.items() for value in values}
        for layer in graph.layers:
            layer.name = owners.get(layer.outputs[0].name) or layer.name
        graph.notes[:0] = [*self._given.notes, *(note for note in model.notes if isinstance(note, GuessNote))]
        return ShapeGraph(graph, None)

    def torch_model(self, inputs: Sequence[InputSpec] | None) -> TorchModel | None:
        if self.has_own_sizes or not has_python_modules(self._call.module):
            return None
        return TorchModel(self._examples(inputs)[0], None, self._given.notes)

    def reference_model(self) -> Runner:
        return torch_runner(self._call)

    def _examples(self, typed: Sequence[InputSpec] | None) -> tuple[Examples, list[str]]:
        """With the notes so far."""
        module, notes = self._call.module, list(self._given.notes)
        if isinstance(module, FlatProgram):
            typed = module.inputs_like(typed)
        examples = find_examples(module, typed, self._hints, self._call.method)
        if typed is None:
            shapes = " and ".join(shape_text(port.shape) for port in examples.ports)
            source = f" from {examples.evidence}" if examples.evidence else ""
            notes.append(GuessNote(f"guessed the input {shapes}{source}; --input-shape sets another."))
        return examples, notes

    def _exported(
        self, examples: Examples, behaviour: Behaviour, signature: Signature, request: OnnxRequest
    ) -> OnnxModel:
        return export_with_torch(examples, behaviour, signature, request, SizeProbe(examples))

    def _signature(self, examples: Examples, own_outputs: Sequence[str], request: OnnxRequest) -> Signature:
        typed = [spec.name for spec in request.inputs or ()] or [None] * len(examples.ports)
        inputs = [
            name or (port.name if self._keeps_own_names else f"input{position}")
            for position, (name, port) in enumerate(zip(typed, examples.ports, strict=True))
        ]
        outputs = [name if self._keeps_own_names else f"output{n}" for n, name in enumerate(own_outputs)]
        outputs = [f"{name}_out" if name in inputs else name for name in outputs]
        if request.output_names and len(request.output_names) != len(outputs):
            count = plural(len(outputs), "output")
            raise UsageError(f"the model has {count}, and --output-names gives {len(request.output_names)}.")
        outputs = list(request.output_names or outputs)
        if len({*inputs, *outputs}) < len(inputs) + len(outputs):
            raise UsageError("two inputs or outputs would have one name. Change --output-names or --input-shape.")
        return Signature(inputs, outputs)
