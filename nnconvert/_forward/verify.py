"""Runs the file that was written, and says what that proved."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnconvert._errors import MismatchError, UnsupportedError
from nnconvert._forward.closeness import HALF, SINGLE, Tolerance
from nnconvert._forward.onnx_model import Draft, axes_text, fits
from nnconvert._forward.ort_sessions import Written
from nnconvert._forward.proof import MATCHES_PYTORCH, MATCHES_REFERENCE, RUNS, Proof
from nnconvert._forward.reference import Reference, compare_with_reference
from nnconvert._forward.trials import Trial, random_inputs, trial_shapes
from nnconvert._model.arrays import Array
from nnconvert._model.dtype import FLOAT16, DType
from nnconvert._model.graph import Graph
from nnconvert._wording import shape_text

if TYPE_CHECKING:
    from torch import nn


def prove(
    path: Path, draft: Draft, dtype: DType | None = None, device: str = "cpu", reference: Reference | None = None
) -> tuple[Draft, Proof]:
    """Raises MismatchError if the file is wrong. What could not be compared is added to the draft's notes.

    A file that does not run may be written again with a fixed batch, so this also returns the draft now at `path`.
    """
    try:
        return draft, _verify(path, draft, HALF if dtype == FLOAT16 else SINGLE, device, reference)
    except UnsupportedError as error:
        if draft.with_fixed_batch:
            fixed = draft.with_fixed_batch()
            fixed.write(path, iter)
            return prove(path, fixed, dtype, device, reference)
        advice = "Try another --input-shape or --opset. With --no-verify, export writes it untried."
        raise UnsupportedError(f"{error.args[0]}\n{advice}") from error


def _verify(path: Path, draft: Draft, tolerance: Tolerance, device: str, reference: Reference | None) -> Proof:
    with ThreadPoolExecutor(1) as background:  # onnxruntime loads and runs while torch does
        loading = background.submit(Written, path, draft, device)
        trials = [
            Trial(inputs, background.submit(lambda arrays: loading.result().run(arrays), inputs))
            for inputs in (random_inputs(draft.inputs, shapes) for shapes in trial_shapes(draft.inputs))
        ]
        model, written = _witness(draft), loading.result()
        proof = None if model is None else _against_torch(written, draft, trials, model, tolerance)
        proof = proof or _by_shapes(draft, trials, written.device)
    if reference is None:
        return proof
    error = compare_with_reference(written, draft, reference, proof.wording == MATCHES_PYTORCH)
    return replace(proof, wording=MATCHES_REFERENCE, error=error)


def _witness(draft: Draft) -> "nn.Module | None":
    try:
        return draft.witness() if draft.witness else None
    except UnsupportedError as error:
        draft.notes.append(f"not compared with PyTorch: {error}")
        return None


def _against_torch(
    written: Written, draft: Draft, trials: list[Trial], model: "nn.Module", tolerance: Tolerance
) -> Proof | None:
    from nnconvert._forward.against_torch import NoProofError, compare
    from nnconvert._runtime.foreign_code import CodeError

    results = []
    for trial in trials:
        try:
            results.append(compare(written, model, trial, draft.layers, tolerance))
        except (NoProofError, CodeError) as error:
            draft.notes.append(f"not compared with PyTorch at {shape_text(trial.shapes[0])}: {error}")
            break
    if not results:
        return None
    layers, errors = zip(*results, strict=True)
    if max(errors) > tolerance.output:
        draft.notes.append(f"the model magnifies rounding: its outputs differ by {max(errors):.1e} of their scale.")
    shapes = [trial.shapes for trial in trials[: len(results)]]
    return Proof(MATCHES_PYTORCH, shapes, min(layers), max(errors), written.device)


def _by_shapes(draft: Draft, trials: list[Trial], device: str) -> Proof:
    if draft.graph:
        _check_layers(draft, draft.graph, trials[0].results.result().layers)
    for trial in trials:
        symbols = {
            axis: size
            for port, shape in zip(draft.inputs, trial.shapes, strict=True)
            for axis, size in zip(port.axes, shape, strict=False)
            if isinstance(axis, str) and draft.graph  # others' models use one symbol for several sizes
        }
        for port, array in zip(draft.outputs, trial.results.result().outputs, strict=True):
            if port.axes or draft.graph:
                _require_shape(port.name, [symbols.get(a, a) if isinstance(a, str) else a for a in port.axes], array)
    return Proof(RUNS, [trial.shapes for trial in trials], 0, None, device)


def _check_layers(draft: Draft, graph: Graph, found: dict[str, list[Array]]) -> None:
    not_finite = []
    for layer, arrays in zip(graph.layers, found.values(), strict=True):
        for port, array in zip(layer.outputs, arrays, strict=True):
            _require_shape(f"layer {layer.name} ({layer.module.type})", port.shape, array)
            if not np.isfinite(array).all():
                not_finite.append(layer.name)
    if not_finite:
        draft.notes.append(f"on random input, layer {not_finite[0]} is the first to give NaN or infinity.")


def _require_shape(place: str, axes: Sequence[int | str | None], array: Array) -> None:
    if not fits(axes, array.shape):
        raise MismatchError(
            f"{place} gives {shape_text(array.shape)} where {axes_text(axes)} was predicted.\nNo file was written."
        )
