"""The `profile` command: where a model's time goes."""

from dataclasses import dataclass
from typing import Any

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._forward.forward import OnnxRequest
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.resolve import resolve
from nnconvert._model.brief import brief
from nnconvert._model.choices import Device
from nnconvert._model.inputs import TypedNames, TypedShapes, parse_inputs, parse_names
from nnconvert._model.tensor import Shape
from nnconvert._ops.profile.measurement import Measurement
from nnconvert._progress import Progress

_USUAL_GAP = 0.25


@dataclass(frozen=True)
class LayerTime:
    """A layer that runs several times has the sum of its runs."""

    name: str
    type: str
    forward_ms: float
    backward_ms: float | None
    share: float  # of all layers' time
    multiply_adds: int | None


@brief
@dataclass(frozen=True)
class Profile:
    """The totals are timed apart, with no hooks, so the layers need not add up to them exactly."""

    device: str
    engine: str  # 'torch' or 'onnxruntime'
    input_shapes: list[Shape]
    runs: int
    layers: list[LayerTime]
    forward_ms: float
    backward_ms: float | None
    notes: list[str]


def profile(
    source: Model,
    *,
    input_shapes: TypedShapes | None = None,
    take_output: TypedNames = (),
    backward: bool = False,
    device: Device = "auto",
    runs: int | None = None,
    code: PathLike | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    method: str | None = None,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> Profile:
    """Median times of each layer, after a warm-up. By default it runs as often as fits a few seconds."""
    if runs is not None and runs < 1:
        raise UsageError("--runs takes a number from 1 up.")
    checkpoint = as_checkpoint(source)
    inputs, taken = parse_inputs(input_shapes), parse_names(take_output)
    if taken and backward:
        raise UsageError(
            "a part that --take-output cuts out is timed in onnxruntime, forward only. Leave out --backward."
        )
    with blaming(checkpoint.path):
        forward = resolve(checkpoint, ModelCode(model, args, trust_code, code, method), "profile {}", inputs, progress)
        if in_torch := None if taken else forward.torch_model(inputs):
            from nnconvert._ops.profile.in_torch import measure_in_torch

            return _profile(measure_in_torch(in_torch, device, backward, runs, progress), inputs is None)
        if backward:
            raise UsageError("only PyTorch modules have a backward pass to time. Leave out --backward.")
        from nnconvert._frontends.input_shape.guess import declared_shapes
        from nnconvert._ops.profile.in_onnxruntime import measure_in_onnxruntime

        is_guess = inputs is None and not declared_shapes(checkpoint.module.inputs)
        request = OnnxRequest(inputs, take_outputs=taken)
        return _profile(measure_in_onnxruntime(forward, request, device, runs, progress), is_guess)


def _profile(found: Measurement, is_guess: bool) -> Profile:
    seconds = {name: (found.layer_forward.get(name, 0), found.layer_backward.get(name, 0)) for name in found.types}
    total = sum(map(sum, seconds.values())) or 1
    layers = [
        LayerTime(
            name,
            found.types[name],
            forward * 1000,
            None if found.backward is None else backward * 1000,
            (forward + backward) / total,
            found.multiply_adds.get(name),
        )
        for name, (forward, backward) in seconds.items()
    ]
    notes = list(found.notes)
    if is_guess:
        notes.append("the input shape is a guess; --input-shape sets another")
    ratio = total / (found.forward + (found.backward or 0))
    if abs(ratio - 1) > _USUAL_GAP:
        notes.append(
            f"the layers add up to {ratio:.0%} of the whole: work between layers, the cost of timing tiny ones, "
            "or a busy machine. A larger batch narrows the gap"
        )
    backward_ms = None if found.backward is None else found.backward * 1000
    return Profile(
        found.device,
        found.engine,
        found.input_shapes,
        found.runs,
        layers,
        found.forward * 1000,
        backward_ms,
        notes,
    )
