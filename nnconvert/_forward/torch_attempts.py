"""The export with the most dynamic axes that either of torch's exporters gets right.

Both can bake in a size that they call dynamic, so each attempt is verified at other sizes before it counts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nnconvert._errors import MismatchError, NnconvertError, UnsupportedError
from nnconvert._formats.onnx.proto import take_weights
from nnconvert._formats.write.onnx import ir_version
from nnconvert._forward.forward import DEFAULT_OPSET, OnnxRequest
from nnconvert._forward.from_onnx import from_proto
from nnconvert._forward.onnx_model import OnnxModel, temporary_file
from nnconvert._forward.verify import verify
from nnconvert._model.inputs import BATCH
from nnconvert._model.notes import FixedSizeNote
from nnconvert._runtime import captured_graph
from nnconvert._runtime.behaviour import Behaviour
from nnconvert._runtime.dynamic_axes import Axis, Place, Shapes, SizeProbe
from nnconvert._runtime.examples import Examples
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.runner import torch_runner
from nnconvert._runtime.torch_export import Exporter, capture, exporters_for
from nnconvert._runtime.trusted import FlatProgram
from nnconvert._wording import listing

_LOWEST_OPSET = 18  # that torch.export writes itself; a pass goes further down


class Signature(NamedTuple):
    inputs: list[str]
    outputs: list[str]


class _Attempt(NamedTuple):
    model: OnnxModel
    axes: list[Axis]  # those that stayed dynamic


def export_with_torch(
    examples: Examples,
    behaviour: Behaviour,
    signature: Signature,
    request: OnnxRequest,
    probe: SizeProbe,
    exporters: Sequence[Exporter] = (),
) -> OnnxModel:
    """With its proof, unless the request wants none. `exporters` are tried in place of the usual ones."""
    search = _Search(examples, behaviour, signature, request, probe, exporters)
    allowed = search.allowed_axes()
    is_listed = isinstance(request.dynamic, tuple)
    for axes in [allowed] if is_listed else _choices(allowed):
        best = search.best_with(axes)
        if best and (not is_listed or best.axes == axes):
            lost = [axis.name for axis in allowed if axis not in best.axes]
            note = FixedSizeNote(
                f"the model takes another {listing(lost)}, but no export of that was right: it is fixed."
            )
            return replace(best.model, notes=[*best.model.notes, *([note] if lost else [])])
    raise search.failure(is_listed)


def _choices(axes: list[Axis]) -> list[list[Axis]]:
    batch, rest = [axis for axis in axes if axis.name == BATCH], [axis for axis in axes if axis.name != BATCH]
    return [axes, batch, rest, []] if batch and rest else [axes, []] if axes else [[]]


class _Search:
    def __init__(
        self,
        examples: Examples,
        behaviour: Behaviour,
        signature: Signature,
        request: OnnxRequest,
        probe: SizeProbe,
        exporters: Sequence[Exporter],
    ) -> None:
        self._examples, self._behaviour, self._signature, self._request = examples, behaviour, signature, request
        self._probe = probe
        self._is_as_saved = request.dynamic is None and not request.take_outputs
        self._exporters = list(exporters) or exporters_for(
            examples.call.module, keeps_saved_axes=self._is_as_saved, may_trace=not behaviour.value_reads
        )
        self._bounds: dict[Place, tuple[int, int | None]] = {}  # those that one exporter found test the other too
        self._errors: dict[Exporter, NnconvertError | None] = dict.fromkeys(self._exporters)

    def allowed_axes(self) -> list[Axis]:
        module, dynamic = self._examples.call.module, self._request.dynamic
        if isinstance(module, FlatProgram) and dynamic is None:
            saved = [(n, axis) for n, spec in enumerate(module.inputs_like(None)) for axis in spec.dynamic]
            return self._probe.listed_axes(saved)
        can_compare = self._request.verify and not self._behaviour.is_random
        return self._probe.free_axes(("auto" if can_compare else "batch") if dynamic in (None, "auto") else dynamic)

    def best_with(self, axes: list[Axis]) -> _Attempt | None:
        best = None
        for exporter in list(self._exporters):
            try:
                attempt = self._attempt(exporter, axes)
            except (CodeError, UnsupportedError, MismatchError) as error:
                self._errors[exporter] = error
                if isinstance(error, CodeError):  # it is slow to fail, and likely to do so again
                    self._exporters.sort(key=lambda other: other is exporter)
                continue
            best = attempt if best is None or len(attempt.axes) > len(best.axes) else best
            if best.axes == axes:
                break
        return best

    def failure(self, is_listed: bool) -> NnconvertError:
        """A wrong result says most, and otherwise each exporter's last word."""
        errors = [error for error in self._errors.values() if error]
        reasons = list(dict.fromkeys(error.args[0].partition("\n")[0] for error in errors))
        if is_listed:
            advice = "Leave out --dynamic, to keep those axes that can be."
            return UnsupportedError(
                "\n".join(["no export was right with all of these axes dynamic.", *reasons, advice])
            )
        if verdicts := [error for error in errors if not isinstance(error, CodeError)]:
            return max(verdicts, key=lambda error: isinstance(error, MismatchError))
        if reads := self._behaviour.value_reads:
            reasons.append(
                f"The model uses a tensor's values in Python ({reads[0]}), which a trace would freeze. "
                "Write that step with tensor operations, or script the model and use --trust-code."
            )
        return UnsupportedError("\n".join([*reasons, "Try another --opset, or a part with --module or --take-output."]))

    def _attempt(self, exporter: Exporter, axes: list[Axis]) -> _Attempt:
        examples, request, probe = self._examples, self._request, self._probe
        opset = max(request.opset or DEFAULT_OPSET, _LOWEST_OPSET)
        grown = [axis for axis in axes if examples.ports[axis.places[0][0]].shape[axis.places[0][1]] == 1]
        shapes = probe.shapes({place: axis.sizes[0] for axis in grown for place in axis.places})  # 1 is special
        free = [place for axis in axes for place in axis.places]
        captured = capture(exporter, examples.call, examples.tensors_at(shapes), free, opset)
        if len(captured.model.graph.outputs) - sum(captured.taps.values()) != len(self._signature.outputs):
            raise UnsupportedError("the model gives other outputs while it is exported than when it runs.")
        self._bounds |= captured.bounds
        axes = [axis for axis in axes if all(captured_graph.is_free(captured, place) for place in axis.places)]
        if not set(grown) <= set(axes):
            raise UnsupportedError(f"torch fixes the {grown[0].name}.")
        names = {place: axis.name for axis in axes for place in axis.places}
        ports = [
            port._replace(name=name, axes=tuple(names.get((n, axis), size) for axis, size in enumerate(port.shape)))
            for n, (port, name) in enumerate(zip(examples.ports, self._signature.inputs, strict=True))
        ]
        outputs = dict(zip(self._signature.outputs, probe.output_axes(axes), strict=True))
        proto, layers = captured_graph.finish(captured, ports, outputs)
        proto.ir_version = ir_version(opset)
        model = from_proto(proto, take_weights(proto), opset)
        inputs = [port._replace(dtype=own.dtype) for port, own in zip(ports, model.inputs, strict=True)]
        model = replace(model, inputs=inputs, layers=layers)
        if request.verify:
            model = self._verified(model, [*probe.trials(axes), *probe.past(axes, self._bounds)])
        return _Attempt(model, axes)

    def _verified(self, model: OnnxModel, trials: Sequence[Shapes]) -> OnnxModel:
        runner = None if self._behaviour.is_random else torch_runner(self._examples.call)
        model = replace(model, trial_shapes=trials)
        with temporary_file(model) as path:
            model = verify(model, path, lambda: runner, self._request.device)
        if model.proof and len(model.proof.input_shapes) < len(trials):
            raise UnsupportedError("it could not be compared with PyTorch at another size.")
        return model
