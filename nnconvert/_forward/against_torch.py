"""Holds what onnxruntime computed against PyTorch, layer by layer."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain

import numpy as np

from nnconvert._errors import MismatchError
from nnconvert._forward.closeness import Agreement, NoProofError, Tolerance, beyond, has_nan, nudged, worst
from nnconvert._forward.ort_sessions import OrtSessions, Results
from nnconvert._forward.ranked_rows import in_order_of
from nnconvert._forward.trials import Trial
from nnconvert._model.arrays import Array
from nnconvert._runtime.call import Call
from nnconvert._runtime.ort_errors import OrtError
from nnconvert._runtime.trace import RoundedSampling, Trace, trace
from nnconvert._wording import shape_text


def compare_layers(sessions: OrtSessions, model: Call, trial: Trial, tolerance: Tolerance) -> Agreement:
    inputs = trial.inputs
    wanted, found = _side_by_side(model, inputs, trial.results, tolerance)
    if _first_nan(wanted):  # it may take a root or a logarithm of its input
        inputs = [np.abs(array) for array in inputs]
        wanted, found = _side_by_side(model, inputs, partial(sessions.run, inputs), tolerance)
    outputs, plain = (
        in_order_of(wanted.outputs, side, sessions.model.outputs) for side in (found.outputs, found.unfused)
    )
    unfused = Trace({name: found.layers[name] for name in wanted.layers}, plain)
    has_drifted = worst(unfused.outputs, wanted.outputs).relative > tolerance.layer or any(
        arrays is not found.layers[name] for name, arrays in wanted.layers.items()
    )
    steps = chain(_wrong_shapes(unfused, wanted), _wrong_steps(model, inputs, unfused, tolerance))
    fault = next(steps, None) if has_drifted else None
    if fault is None:
        if place := _first_nan(wanted):
            raise NoProofError(f"PyTorch itself gives NaN from {place} on.")
        fault = next(_wrong_outputs(outputs, unfused.outputs, wanted.outputs, tolerance), None)
    if fault:
        shapes = " and ".join(shape_text(array.shape) for array in inputs)
        raise MismatchError(
            f"the export differs from PyTorch: {fault}, for the input {shapes}.\n"
            f"No file was written. {_advice(model, inputs, wanted)}"
        )
    return Agreement(len(wanted.layers), worst(outputs, wanted.outputs).relative)


def _side_by_side(
    model: Call, inputs: Sequence[Array], run: Callable[[], Results], tolerance: Tolerance
) -> tuple[Trace, Results]:
    """To spare the memory, onnxruntime's arrays stand for each layer of PyTorch that agrees with them."""
    try:
        found = run()
    except OrtError:
        trace(model, inputs, (), {})  # if PyTorch fails too, the export is not at fault
        raise

    def agreeing(name: str, arrays: list[Array]) -> list[Array] | None:
        return found.layers[name] if worst(found.layers[name], arrays).relative <= tolerance.layer else None

    return trace(model, inputs, found.layers, {}, agreeing), found


def _wrong_shapes(found: Trace, wanted: Trace) -> Iterator[str]:
    """PyTorch could not even go on from such a layer."""
    for name, arrays in wanted.layers.items():
        if [x.shape for x in found.layers[name]] != [x.shape for x in arrays]:
            yield f"layer {name} {worst(found.layers[name], arrays)}"


def _wrong_steps(model: Call, inputs: Sequence[Array], found: Trace, tolerance: Tolerance) -> Iterator[str]:
    """Tells a wrong layer from rounding that grew with depth, by feeding each torch layer onnxruntime's own input.

    A layer may still magnify one rounding, as a norm of nearly equal values does. That is measured, by moving its
    input a rounding up and down, and likewise the positions at which it interpolates.
    """

    def run(step: float) -> Trace:
        forced = {name: nudged(arrays, step) for name, arrays in found.layers.items()}
        return trace(model, nudged(inputs, step), found.layers, forced)

    @cache  # most models never need these
    def moved() -> list[Trace]:
        with RoundedSampling():
            return [run(tolerance.step), run(-tolerance.step)]

    alone = run(0)
    modules = dict(model.module.named_modules())
    for name, wanted in alone.layers.items():
        if has_nan(wanted):
            return
        module = modules[name if name in modules else name.partition("#")[0]]
        floor = tolerance.floor if not list(module.parameters()) else 0
        if not any(beyond(found.layers[name], wanted, [], tolerance.layer, floor)):
            continue
        nearby = [other.layers.get(name, wanted) for other in moved()]
        for _, gap in beyond(found.layers[name], wanted, nearby, tolerance.layer, floor):
            yield f"{f'layer {name}' if name else 'the model'} ({type(module).__name__}) {gap}"
    if not has_nan(alone.outputs) and any(beyond(found.outputs, alone.outputs, [], tolerance.output, tolerance.floor)):
        nearby = [other.outputs for other in moved()]
        for number, gap in beyond(found.outputs, alone.outputs, nearby, tolerance.output, tolerance.floor):
            yield f"output{number} {gap}"


def _wrong_outputs(
    found: Sequence[Array], unfused: Sequence[Array], wanted: Sequence[Array], tolerance: Tolerance
) -> Iterator[str]:
    """Every step is sound by now, so the unfused outputs show how far rounding carries."""
    for number, gap in beyond(found, wanted, [unfused], tolerance.output, tolerance.floor):
        yield f"output{number} {gap}"


def _first_nan(wanted: Trace) -> str | None:
    for name, arrays in wanted.layers.items():
        if has_nan(arrays):
            return f"layer {name}"
    return "the output" if has_nan(wanted.outputs) else None


def _advice(model: Call, inputs: Sequence[Array], wanted: Trace) -> str:
    if not has_nan(wanted.outputs) and worst(trace(model, inputs, (), {}).outputs, wanted.outputs).absolute:
        return "The model gives other results on each run, even in evaluation mode. If it should, add --no-verify."
    return "Try another --opset, and please report this."
