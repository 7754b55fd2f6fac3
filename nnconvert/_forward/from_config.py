"""The route for a model whose config names its architecture: transformers or timm builds it, and torch exports it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nnconvert._errors import UsageError
from nnconvert._forward.built_model import UserModel
from nnconvert._forward.forward import Forward, OnnxRequest
from nnconvert._forward.from_code import CodeForward
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.torch_attempts import Signature, export_with_torch
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import InputSpec
from nnconvert._model.notes import GuessNote
from nnconvert._runtime.behaviour import Behaviour
from nnconvert._runtime.examples import Examples
from nnconvert._runtime.hub.choice import first_that_runs, positions
from nnconvert._runtime.hub.exporter import library_exporters
from nnconvert._runtime.hub.generation import halves
from nnconvert._runtime.hub.inputs import unfed_inputs
from nnconvert._runtime.hub.library_model import Interface
from nnconvert._runtime.stated_axes import StatedProbe, axis_sizes
from nnconvert._wording import listing

# The interfaces that a model may have, the likeliest first.
Candidates = Callable[[], Iterable[Interface]]


class ConfigForward(CodeForward):
    def __init__(self, checkpoint: Checkpoint, given: UserModel, code: ModelCode, candidates: Candidates) -> None:
        super().__init__(checkpoint, given, code)
        self._checkpoint, self._code, self._candidates = checkpoint, code, candidates
        self._keeps_own_names = True
        self._interface: Interface

    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        model = super().onnx_model(request)
        free, sizes = axis_sizes(model.inputs), axis_sizes(self._interface.ports)
        notes = list(model.notes)
        if guessed := [
            f"a {name} of {sizes[name]}" for name in sizes if name in set(self._interface.guessed) - set(free)
        ]:
            notes.append(GuessNote(f"guessed {listing(guessed)}; --input-shape sets another."))
        if self._interface.has_decoder and not request.take_outputs:
            notes.append("this is the encoder and the decoder in one graph. export -o FOLDER/ writes them apart.")
        if unfed := unfed_inputs(self._interface):
            notes.append(f"the model can take {listing(unfed)} too, which this graph leaves out.")
        return replace(model, notes=notes)

    def library_files(self, request: OnnxRequest) -> dict[str, tuple[Forward, OnnxRequest]]:
        if not next((candidate.has_decoder for candidate in self._candidates()), False):
            return {"model.onnx": (self, request)}
        whole = first_that_runs(self._candidates(), request.inputs)
        renames = {spec.name for spec in request.inputs or ()} - {None, *(port.name for port in whole.ports)}
        if request.take_outputs or renames or len(request.output_names) not in (0, 2):
            raise UsageError(
                "the encoder and the decoder become two files, with one output each and their own input names. "
                "To change those, write one graph with -o FILE.onnx."
            )
        files = {}
        for position, (name, half) in enumerate(zip(("encoder", "decoder"), halves(whole), strict=True)):
            given = self._given._replace(notes=[]) if position else self._given
            forward: Forward = ConfigForward(self._checkpoint, given, self._code, [half].copy)
            names = request.output_names[position : position + 1]
            files[f"{name}_model.onnx"] = forward, replace(request, inputs=None, output_names=names)
        return files

    def _examples(self, typed: Sequence[InputSpec] | None) -> tuple[Examples, list[str]]:
        self._interface = first_that_runs(self._candidates(), typed)
        return Examples(self._interface.call, self._interface.ports), list(self._given.notes)

    def _signature(self, examples: Examples, own_outputs: Sequence[str], request: OnnxRequest) -> Signature:
        typed = dict(zip(positions(request.inputs or (), examples.ports), request.inputs or (), strict=True))
        inputs = [typed.get(position, InputSpec(None, port.shape)) for position, port in enumerate(examples.ports)]
        return super()._signature(examples, own_outputs, replace(request, inputs=inputs))

    def _exported(
        self, examples: Examples, behaviour: Behaviour, signature: Signature, request: OnnxRequest
    ) -> OnnxModel:
        # A text model of one length is of no use, so that stays free even where nothing is verified.
        lengths = [name for name in axis_sizes(examples.ports) if "sequence" in name and request.dynamic != "batch"]
        probe = StatedProbe(examples, self._interface.further_sizes, lengths)
        exporters = library_exporters(examples, behaviour.value_reads, isinstance(request.dynamic, tuple))
        return export_with_torch(examples, behaviour, signature, request, probe, exporters)
