"""The scale of each layer's output on a seeded input."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnconvert._forward.model_code import ModelCode
from nnconvert._model.arrays import Array, from_array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import InputSpec
from nnconvert._progress import Progress
from nnconvert._weights.scaling.assess import Activation
from nnconvert._weights.scaling.health import FLOAT16_LARGEST, Finding, Range, times_text
from nnconvert._weights.statistics import Statistics, measure

_HEALTHY_GAIN = Range(0.01, 200)
# Below this a layer's output may be all bias, however small its input was.
_LARGEST_BIAS = 1.0
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Activations(NamedTuple):
    layers: list[Activation]
    findings: list[Finding]
    notes: list[str]


def run_activations(
    checkpoint: Checkpoint,
    typed: Sequence[InputSpec] | None,
    taken: Sequence[str],
    code: ModelCode,
    progress: Progress | None,
) -> Activations:
    from nnconvert._formats.write.onnx import expose
    from nnconvert._forward.forward import OnnxRequest
    from nnconvert._forward.resolve import resolve
    from nnconvert._forward.runnable import runnable_onnx
    from nnconvert._model.random_inputs import random_inputs
    from nnconvert._runtime.session import Session

    forward = resolve(checkpoint, code, "scaling {} --activations", typed, progress)
    with runnable_onnx(forward, OnnxRequest(typed, take_outputs=taken), expose_layers=True) as (path, model):
        outputs = {name: values[0] for name, values in model.steps.items() if values}
        sources = _sources_of_products(path)
        known = {value for values in model.steps.values() for value in values} | {p.name for p in model.outputs}
        with path.open("ab") as file:
            file.write(expose(set(sources.values()) - known))
        session = Session(path, optimise=False)
        inputs = random_inputs(model.inputs)
        values = dict(zip((output.name for output in session.outputs), session.run(inputs), strict=True))
    arrays = {
        name: array for name, array in values.items() if isinstance(array, np.ndarray) and array.dtype.kind == "f"
    }
    found = {name: measure({name: from_array(array)})[name] for name, array in arrays.items() if array.size}
    layers = [
        Activation(name, arrays[value].shape, found[value], _gain(found[value], found.get(sources.get(value, ""))))
        for name, value in outputs.items()
        if value in found
    ]
    findings, notes = _judge(layers, {layer.name: arrays[outputs[layer.name]] for layer in layers})
    return Activations(layers, findings, [*model.notes, *notes])


def _sources_of_products(path: Path) -> dict[str, str]:
    """For each value that is another one times weights, perhaps with a bias added, that other one."""
    from nnconvert._formats.detect import read_contents
    from nnconvert._formats.onnx.proto import read_proto

    model, weights = read_proto(path, read_contents(path).root)
    constants, sources = {"", *weights}, {}
    for node in model.graph.node:
        varying = [value for value in node.input if value not in constants]
        if not varying:
            constants.update(node.output)
        elif node.op_type in _PRODUCTS and varying == node.input[:1]:
            sources[node.output[0]] = varying[0]
        elif node.op_type in ("Add", "Transpose") and len(varying) == 1 and varying[0] in sources:
            sources[node.output[0]] = sources[varying[0]]
    return sources


def _gain(output: Statistics, source: Statistics | None) -> float | None:
    return output.rms / source.rms if source and source.rms > 0 else None


def _judge(layers: list[Activation], arrays: dict[str, Array]) -> tuple[list[Finding], list[str]]:
    """What follows the first broken layer says nothing. Growth through depth is healthy, and gets a note at most."""
    findings: list[Finding] = []
    notes: list[str] = []
    for layer in layers:
        found = layer.statistics
        may_be_mask = layer.gain is None and layer is not layers[-1]  # which is minus infinity on purpose
        if found.nan or (found.inf and (not may_be_mask or np.isposinf(arrays[layer.name]).any())):
            kind, what = ("activation_nan", "turns NaN") if found.nan else ("activation_inf", "overflows to infinity")
            message = f"the first layer whose output {what}, in {found.nan or found.inf:,} of {found.count:,} values"
            findings.insert(0, Finding(layer.name, "error", kind, message))
            break
        if found.max > FLOAT16_LARGEST and not notes:
            notes.append(f"in float16, {layer.name} would be the first to overflow: its output reaches {found.max:.3g}")
        if layer.gain and not _HEALTHY_GAIN.holds(layer.gain) and (layer.gain < 1 or found.rms > _LARGEST_BIAS):
            sizes = f"rms {found.rms:.3g} against {found.rms / layer.gain:.3g}"
            message = f"its output is {times_text(layer.gain)} than its input ({sizes})"
            findings.append(Finding(layer.name, "warning", "activation_scale", message))
    return findings, notes
