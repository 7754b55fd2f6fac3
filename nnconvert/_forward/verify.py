"""Runs the file that was written, and says what that proved."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nnconvert._errors import MismatchError, UnsupportedError
from nnconvert._forward.closeness import (
    SINGLE,
    Agreement,
    NoProofError,
    Tolerance,
    beyond,
    has_nan,
    nudged,
    worst,
)
from nnconvert._forward.onnx_model import OnnxModel, axes_text, fits
from nnconvert._forward.ort_sessions import OrtSessions
from nnconvert._forward.proof import WORDINGS, Proof
from nnconvert._forward.trials import Trial, trial_shapes
from nnconvert._model.arrays import Array
from nnconvert._model.graph import Graph
from nnconvert._model.random_inputs import SPREADS, Spread, random_inputs
from nnconvert._runtime.runner import Runner
from nnconvert._wording import listing, shape_text

_LARGEST_PROVED_ERROR = 0.05  # of the outputs' scale
_OTHER_SEEDS = (2, 3, 4, 5)  # a few, since two labels may be drawn alike
ADVICE = "Try another --input-shape or --opset. With --no-verify, export writes it untried."


def verify(
    model: OnnxModel,
    path: Path,
    against: Callable[[], Runner | None],
    device: str = "cpu",
    meanwhile: Callable[[], None] = lambda: None,
) -> OnnxModel:
    """The model that lies at `path`, with its proof and with notes on what could not be compared.

    Raises MismatchError if it is wrong. `meanwhile` is called while onnxruntime runs the file, and `against` only
    after that, so that the two need not hold the weights at once.
    """
    notes, tolerance, sessions = list(model.notes), SINGLE, OrtSessions(path, model, device)
    try:
        with ThreadPoolExecutor(1) as background:
            running = background.submit(_trials, model, sessions, tolerance)
            meanwhile()
            trials, doubt = running.result()
        runner = _runner(against, notes)
        if runner and runner.call is None and model.layers:  # it shows only its outputs
            trials, doubt = _trials(replace(model, layers={}), sessions, tolerance, trials)
        proof = runner and _compared(sessions, runner, trials, tolerance, notes)
        notes += sessions.notes
        if proof and not proof.layers_compared and (proof.error or 0) > _LARGEST_PROVED_ERROR:
            doubt = doubt or "rounding alone moves the outputs so far that a fault could hide in it"
        if proof and doubt:
            return unproved(replace(model, proof=proof, notes=notes), [doubt])
        proof = proof or _by_shapes(model, trials, sessions.device, notes)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error.args[0]}\n{ADVICE}") from error
    return replace(model, proof=proof, notes=notes)


def _trials(
    model: OnnxModel, sessions: OrtSessions, tolerance: Tolerance, earlier: Sequence[Trial] = ()
) -> tuple[Sequence[Trial], str | None]:
    spread, doubt = telling_spread(model, sessions.outputs, tolerance)
    if earlier and earlier[0].spread == spread:
        return earlier, doubt
    sizes = model.trial_shapes or trial_shapes(model.inputs)
    samples = [random_inputs(model.inputs, shapes, spread=spread) for shapes in sizes]
    return [Trial(*run, spread) for run in zip(samples, sessions.run_each(samples), strict=True)], doubt


def unproved(model: OnnxModel, doubts: Sequence[str]) -> OnnxModel:
    """The model without its claim of a match, if there are `doubts`: reasons why agreement proves nothing."""
    proof = model.proof
    if proof and doubts:
        proof = replace(proof, wording=WORDINGS["shapes"], level="shapes", layers_compared=0, error=None)
    return replace(model, proof=proof, notes=[*model.notes, *(f"not proved: {doubt}." for doubt in doubts)])


def telling_spread(
    model: OnnxModel, run: Callable[[Sequence[Array]], list[Array]], tolerance: Tolerance
) -> tuple[Spread, str | None]:
    """Random values at which a comparison could fail; or if there are none, why not."""
    # Where no layers are compared, a constant would pass for outputs that move by less than the tolerance.
    least = 0.0 if model.layers else tolerance.output
    doubts = []
    for spread in SPREADS:
        first = run(random_inputs(model.inputs, spread=spread))
        others = (run(random_inputs(model.inputs, None, seed, spread)) for seed in _OTHER_SEEDS)
        if empty := [port.name for port, array in zip(model.outputs, first, strict=True) if not array.size]:
            doubts.append(f"on random input {listing(empty, 3)} came out empty, so there was nothing to compare")
        elif not any(worst(other, first).relative > least for other in others):
            doubts.append("on random input the outputs do not depend on the input, or too little to compare")
        else:
            return spread, None
    return "normal", f"{doubts[0]}. A --reference with a real sample can prove it"


def _runner(against: Callable[[], Runner | None], notes: list[str]) -> Runner | None:
    try:
        return against()
    except UnsupportedError as error:
        notes.append(f"not compared with its framework: {error}")
        return None


def _compared(
    sessions: OrtSessions, runner: Runner, trials: Sequence[Trial], tolerance: Tolerance, notes: list[str]
) -> Proof | None:
    from nnconvert._runtime.foreign_code import CodeError

    results = []
    for trial in trials:
        try:
            results.append(_compare_past_ties(sessions, runner, trial, tolerance))
        except (NoProofError, CodeError) as error:
            notes.append(f"not compared with {runner.name} at {shape_text(trial.shapes[0])}: {error}")
            break
    if not results:
        return None
    layers, errors = zip(*results, strict=True)
    if max(errors) > tolerance.output:
        notes.append(f"the model magnifies rounding: its outputs differ by {max(errors):.1e} of their scale.")
    shapes = [trial.shapes for trial in trials[: len(results)]]
    return Proof(WORDINGS[runner.level], shapes, min(layers), max(errors), sessions.device, runner.level)


def _compare_past_ties(sessions: OrtSessions, runner: Runner, trial: Trial, tolerance: Tolerance) -> Agreement:
    """Rounding may carry one of a detector's findings over a threshold. A fault shows on other values too."""
    lists_findings = not sessions.layers and any(port.axes[:1] == (None,) for port in sessions.model.outputs)
    for seed in _OTHER_SEEDS[:2] if lists_findings else ():
        try:
            return _compare(sessions, runner, trial, tolerance)
        except MismatchError:
            inputs = random_inputs(sessions.model.inputs, trial.shapes, seed, trial.spread)
            trial = Trial(inputs, partial(sessions.run, inputs), trial.spread)
    return _compare(sessions, runner, trial, tolerance)


def _compare(sessions: OrtSessions, runner: Runner, trial: Trial, tolerance: Tolerance) -> Agreement:
    if runner.call is not None:
        from nnconvert._forward.against_torch import compare_layers

        return compare_layers(sessions, runner.call, trial, tolerance)
    wanted, found = runner.run(trial.inputs), trial.results()
    if has_nan(wanted):
        raise NoProofError(f"{runner.name} itself gives NaN.")
    nearby = []
    if worst(found.outputs, wanted).relative > tolerance.output:  # a deep model may magnify one rounding that much
        nearby = [runner.run(nudged(trial.inputs, step)) for step in (SINGLE.step, -SINGLE.step)]
    for number, gap in beyond(found.outputs, wanted, nearby, tolerance.output, tolerance.floor):
        raise MismatchError(f"the export differs from {runner.name}: output{number} {gap}.\nNo file was written.")
    return Agreement(0, worst(found.outputs, wanted).relative)


def _by_shapes(model: OnnxModel, trials: Sequence[Trial], device: str, notes: list[str]) -> Proof:
    if model.graph:
        _check_layers(model.graph, trials[0].results().layers, notes)
    for trial in trials:
        symbols = {
            axis: size
            for port, shape in zip(model.inputs, trial.shapes, strict=True)
            for axis, size in zip(port.axes, shape, strict=False)
            if isinstance(axis, str) and model.graph  # others' models use one symbol for several sizes
        }
        for port, array in zip(model.outputs, trial.results().outputs, strict=True):
            if port.axes or model.graph:
                _require_shape(port.name, [symbols.get(a, a) if isinstance(a, str) else a for a in port.axes], array)
    return Proof(WORDINGS["shapes"], [trial.shapes for trial in trials], 0, None, device, "shapes")


def _check_layers(graph: Graph, found: dict[str, list[Array]], notes: list[str]) -> None:
    not_finite = []
    for layer, arrays in zip(graph.layers, found.values(), strict=True):
        for port, array in zip(layer.outputs, arrays, strict=True):
            _require_shape(f"layer {layer.name} ({layer.module.type})", port.certain_shape, array)
            if not np.isfinite(array).all():
                not_finite.append(layer.name)
    if not_finite:
        notes.append(f"on random input, layer {not_finite[0]} is the first to give NaN or infinity.")


def _require_shape(place: str, axes: Sequence[int | str | None], array: Array) -> None:
    if not fits(axes, array.shape):
        raise MismatchError(
            f"{place} gives {shape_text(array.shape)} where {axes_text(axes)} was predicted.\nNo file was written."
        )
