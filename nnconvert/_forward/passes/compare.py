"""Runs a changed model beside the one that it was made from, and says what of the old proof still holds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnconvert._errors import MismatchError, UnsupportedError
from nnconvert._formats.onnx.proto import all_nodes
from nnconvert._forward.closeness import HALF, SINGLE, Gap, Tolerance, gap, has_nan
from nnconvert._forward.onnx_model import OnnxModel, temporary_file
from nnconvert._forward.passes import Changed, Samples
from nnconvert._forward.proof import WORDINGS, Changes, Proof
from nnconvert._forward.ranked_rows import in_order_of
from nnconvert._forward.trials import trial_shapes
from nnconvert._forward.verify import ADVICE, telling_spread, unproved
from nnconvert._model.arrays import Array, numpy_dtype
from nnconvert._model.dtype import FLOAT16, UINT8
from nnconvert._model.graph import Graph, Port
from nnconvert._model.random_inputs import random_inputs
from nnconvert._model.tensor import Shape
from nnconvert._runtime.session import Session

_LARGEST_HALF_ERROR = 0.1  # of the largest value
# An int8 model past either of these is of no use; and past the second pair it gets a note.
_USELESS_RMS_ERROR, _USELESS_AGREEMENT = 0.3, 0.5
_NOTABLE_RMS_ERROR, _NOTABLE_AGREEMENT = 0.1, 0.95
_FEWEST_SAMPLES = 8  # to judge an agreement by
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_HARMLESS = {"names", "metadata"}
_UNPROVED_ORIGINAL = "matches the unchanged export, but that was only run; numbers not compared"


@dataclass
class _Difference:
    """Of one output, over all runs."""

    port: Port
    worst: Gap | None = None
    squared_error: float = 0.0
    squared_size: float = 0.0
    agreeing: int = 0  # rows with the same largest column
    rows: int = 0
    keeps_shape: bool = True

    def add(self, found: Array, wanted: Array, floor: float) -> None:
        new = gap(found, wanted)
        new = new if new.absolute > floor or new.scale > floor else new._replace(absolute=0.0)
        self.worst = new if self.worst is None or new.relative > self.worst.relative else self.worst
        self.keeps_shape &= found.shape == wanted.shape
        if new.problem:
            self.squared_error = math.inf
            return
        finite = np.isfinite(wanted)
        self.squared_error += float(np.square(found[finite].astype(float) - wanted[finite]).sum())
        self.squared_size += float(np.square(wanted[finite], dtype=float).sum())
        if wanted.ndim > 1 and wanted.dtype.kind == "f" and 1 < wanted.shape[1] == math.prod(wanted.shape[1:]):
            self.agreeing += int((found.argmax(1) == wanted.argmax(1)).sum())
            self.rows += len(wanted)

    @property
    def error(self) -> float:
        return self.worst.relative if self.worst else 0.0

    @property
    def rms_error(self) -> float:
        return math.sqrt(self.squared_error / self.squared_size) if self.squared_size else self.error


def compare_with_original(
    changed: Changed, path: Path, changes: Changes, samples: Samples | None, device: str
) -> tuple[OnnxModel, Changes]:
    """The model that lies at `path` with its proof, and `changes` with the errors. Raises MismatchError."""
    model, original = changed.model, changed.original
    is_half = "f16" in changed.passes or any(tensor.dtype == FLOAT16 for tensor in original.weights.values())
    tolerance = HALF if is_half else SINGLE
    try:
        with temporary_file(original) as original_path:
            sessions = Session(original_path, device, for_few_runs=True), Session(path, device, for_few_runs=True)
            trials, doubt = _trials(changed, sessions[0], tolerance)
            on_samples = _differences(changed, sessions, samples(original), tolerance) if samples else None
            is_calibrated = on_samples and "int8" in changed.passes  # its ranges fit the samples, and not noise
            on_trials = None if is_calibrated else _differences(changed, sessions, trials, tolerance)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error.args[0]}\n{ADVICE}") from error
    differences = [*(on_samples or ()), *(on_trials or ())]
    shapes = [[inputs[n].shape for n in changed.inputs] for inputs in trials] if on_trials else []
    proof = Proof(WORDINGS["original"], shapes, 0, None, sessions[1].device, "original")
    if not differences:
        doubt = "the original itself gives NaN"
    elif _draws_random_numbers(original):
        doubt, differences = "the model draws random numbers", []
    if differences:
        changes, notes = _judged(changed, differences, on_samples, changes, tolerance)
        model, proof = replace(model, notes=[*model.notes, *notes]), replace(proof, error=changes.error)
    if not differences or (doubt and not on_samples and not _was_compared(original)):
        was_said = original.proof and original.proof.level == "shapes" and differences
        unproven = unproved(replace(model, proof=proof), [str(doubt)])
        return replace(unproven, notes=model.notes) if was_said else unproven, changes
    proof = _carried_over(original.proof, proof, changed.passes)
    if original.proof and original.proof.level == "original":  # freeing its batch was a change too
        changes = replace(changes, error=proof.error)
    return replace(model, proof=proof), changes


def _trials(changed: Changed, original: Session, tolerance: Tolerance) -> tuple[list[list[Array]], str | None]:
    """Random inputs for the original; and why they could not show a difference, if so."""
    ports = list(changed.original.inputs)
    for position, new in zip(changed.inputs, changed.model.inputs, strict=True):
        if ports[position].dtype.kind == "float" and new.dtype.kind != "float":  # whole numbers, for both
            ports[position] = ports[position]._replace(index_range=(0, 255) if new.dtype == UINT8 else (0, 1))
    model = replace(changed.original, inputs=ports, layers={})
    spread, doubt = telling_spread(model, original.run, tolerance)
    trials = [random_inputs(ports, shapes, spread=spread) for shapes in model.trial_shapes or trial_shapes(ports)]
    other = random_inputs(ports, _with_other_lengths(ports), spread=spread)
    if not model.trial_shapes and [x.shape for x in other] != [port.shape for port in ports]:
        try:
            original.run(other)
            trials.append(other)
        except UnsupportedError:  # it takes only some sizes
            pass
    return trials, doubt


def _with_other_lengths(ports: Sequence[Port]) -> list[Shape]:
    """Each free axis after the first is half as long again."""
    return [
        tuple(n if not axis or isinstance(size, int) else n + (n + 1) // 2 for axis, (size, n) in enumerate(sizes))
        for sizes in (list(zip(port.axes, port.shape, strict=False)) for port in ports)
    ]


def _differences(
    changed: Changed, sessions: tuple[Session, Session], runs: Iterable[Sequence[Array]], tolerance: Tolerance
) -> list[_Difference]:
    """One for each output; none if the original gave NaN on every run."""
    differences, model = [_Difference(port) for port in changed.model.outputs], changed.model
    for inputs in runs:
        wanted = sessions[0].run(inputs)
        if not has_nan(wanted):
            pairs = zip(changed.inputs, model.inputs, strict=True)
            found = sessions[1].run([inputs[position].astype(numpy_dtype(port.dtype)) for position, port in pairs])
            ordered = in_order_of(wanted, found, model.outputs)
            for difference, one, other in zip(differences, ordered, wanted, strict=True):
                difference.add(one, other, tolerance.floor)
    return [difference for difference in differences if difference.worst]


def _judged(
    changed: Changed,
    differences: list[_Difference],
    on_samples: list[_Difference] | None,
    changes: Changes,
    tolerance: Tolerance,
) -> tuple[Changes, list[str]]:
    notes: list[str] = []
    if {"f16", "f32", "int8"}.intersection(changed.passes):
        # One rounding may flip a label or add a box, so such outputs count only where there are no others.
        smooth = [d for d in differences if d.port.dtype.kind == "float" and d.keeps_shape]
        rough = dict.fromkeys(d.port.name for d in differences if d not in smooth and d.error)
        notes += [
            f"{name} came out otherwise than in the original, and is not in the error." for name in rough if smooth
        ]
        differences = smooth or differences
    worst = max(differences, key=lambda difference: difference.error)
    changes = replace(changes, error=worst.error, rms_error=max(difference.rms_error for difference in differences))
    if scores := next((difference for difference in on_samples or () if difference.rows), None):
        changes = replace(changes, top_agreement=scores.agreeing / scores.rows, samples=scores.rows)
    if "int8" in changed.passes:
        return changes, [*notes, *_judge_int8(changes, bool(on_samples))]
    if worst.error > (_LARGEST_HALF_ERROR if tolerance is HALF else tolerance.output):
        flags = " or ".join(f"--{name}" for name in changed.passes if name in ("simplify", "opset"))
        advice = f" Try without {flags}." if flags else ""
        if "f16" in changed.passes:
            advice = " float16 may be too narrow for this model: leave out --dtype."
        raise MismatchError(
            f"the changed model differs from the original: {worst.port.name} {worst.worst}.\n"
            f"No file was written.{advice}"
        )
    if worst.error > tolerance.output:
        notes.append(f"the model magnifies rounding: its outputs differ by {worst.error:.1e} of their scale.")
    return changes, notes


def _judge_int8(changes: Changes, has_samples: bool) -> list[str]:
    error, agreement = changes.rms_error or 0.0, changes.top_agreement if changes.samples >= _FEWEST_SAMPLES else None
    found = f"on {'the samples' if has_samples else 'random input'} its outputs are off by {error:.0%} (rms)"
    found += "" if agreement is None else f", and the top class agrees for {agreement:.0%}"
    if error > _USELESS_RMS_ERROR or (agreement is not None and agreement < _USELESS_AGREEMENT):
        advice = "Try it without --calibrate, or --dtype f16" if has_samples else "Try --dtype f16"
        raise MismatchError(f"int8 spoils this model: {found}.\nNo file was written. {advice}; --no-verify writes it.")
    if error > _NOTABLE_RMS_ERROR or (agreement is not None and agreement < _NOTABLE_AGREEMENT):
        return [f"int8 costs this model accuracy: {found}. Check it on your own task."]
    return []


def _draws_random_numbers(model: OnnxModel) -> bool:
    structure = model.structure
    return not isinstance(structure, Graph) and any(node.op_type in _RANDOM for node in all_nodes(structure))


def _was_compared(model: OnnxModel) -> bool:
    return bool(model.proof and model.proof.level not in ("shapes", "original"))


def _carried_over(earlier: Proof | None, proof: Proof, passes: Sequence[str]) -> Proof:
    """What matches a model that matched its framework, on the same inputs, matches that within both errors."""
    if "int8" in passes:
        return replace(proof, wording=f"differs from the float model by up to {proof.error:.1%} of its outputs' scale")
    if earlier is None:
        return proof
    if earlier.level == "shapes":
        return earlier if _HARMLESS.issuperset(passes) else replace(proof, wording=_UNPROVED_ORIGINAL)
    error = (earlier.error or 0.0) + (proof.error or 0.0)
    return replace(earlier, error=error, input_shapes=proof.input_shapes, device=proof.device)
