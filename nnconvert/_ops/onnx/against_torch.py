"""Holds what onnxruntime computed against PyTorch, layer by layer."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from nnconvert._errors import MismatchError
from nnconvert._model.arrays import Array
from nnconvert._ops.onnx.closeness import HALF, Tolerance, gaps, has_nan, worst
from nnconvert._ops.onnx.written import Written
from nnconvert._runtime.trace import Trace, trace
from nnconvert._wording import shape_text

# Rounding may move the outputs this many times further than it moved the worst layer.
_GROWTH = 10
# Past this share of their scale, outputs are no longer the model's, however sound each layer is.
_LARGEST_HALF_ERROR = 0.1


class Agreement(NamedTuple):
    layers: int
    error: float  # of the outputs, as a share of their scale


class NoProofError(Exception):
    """PyTorch gives NaN, and agreeing on that proves nothing."""


def compare(
    written: Written, model: nn.Module, inputs: Sequence[Array], names: Collection[str], tolerance: Tolerance
) -> Agreement:
    wanted = trace(model, inputs, names, {})
    if _first_nan(wanted):  # it may take a root or a logarithm of its input
        inputs = [np.abs(array) for array in inputs]
        wanted = trace(model, inputs, names, {})
    found = Trace(written.layers(inputs, wanted.layers), written.outputs(inputs))
    drift = max((worst(found.layers[name], arrays).relative for name, arrays in wanted.layers.items()), default=0.0)
    fault = _first_wrong_layer(model, inputs, found, tolerance) if drift > tolerance.layer else None
    if not fault and (place := _first_nan(wanted)):
        raise NoProofError(f"PyTorch itself gives NaN from {place} on.")
    fault = fault or _wrong_output(found, wanted, drift, tolerance)
    if fault:
        shapes = " and ".join(shape_text(array.shape) for array in inputs)
        raise MismatchError(
            f"the export differs from PyTorch: {fault}, for the input {shapes}.\n"
            f"No file was written. {_advice(model, inputs, wanted, tolerance)}"
        )
    return Agreement(len(wanted.layers), worst(found.outputs, wanted.outputs).relative)


def _wrong_output(found: Trace, wanted: Trace, drift: float, tolerance: Tolerance) -> str | None:
    """All layers are sound by now, so `drift`, the largest error in any, shows how far rounding carries."""
    share, floor = tolerance.output, tolerance.floor
    if has_drifted := drift > tolerance.layer:
        share = max(share, min(_GROWTH * drift, _LARGEST_HALF_ERROR if tolerance is HALF else math.inf))
        floor += tolerance.step
    for number, gap in enumerate(gaps(found.outputs, wanted.outputs)):
        may_flip = has_drifted and wanted.outputs[number].dtype.kind != "f"  # such as an argmax
        if gap.problem or (gap.absolute > share * gap.scale + floor and not may_flip):
            return f"output{number} {gap}"
    return None


def _first_wrong_layer(model: nn.Module, inputs: Sequence[Array], found: Trace, tolerance: Tolerance) -> str | None:
    """Tells a wrong layer from rounding that grew with depth, by feeding each torch layer onnxruntime's own input.

    A layer may still magnify one rounding, as a norm of nearly equal values does. That is measured, by moving its
    input a rounding up and down.
    """

    def run(step: float) -> Trace:
        forced = {name: _nudged(arrays, step) for name, arrays in found.layers.items()}
        return trace(model, _nudged(inputs, step), found.layers, forced)

    alone, moved = run(0), [run(tolerance.step), run(-tolerance.step)]
    modules = dict(model.named_modules())
    for name, wanted in alone.layers.items():
        if has_nan(wanted):
            break
        module = modules.get(name) or modules[name.partition("#")[0]]
        floor = tolerance.floor if tolerance is HALF or not list(module.parameters()) else 0
        noises = [gaps(other.layers.get(name, wanted), wanted) for other in moved]
        for gap, *noise in zip(gaps(found.layers[name], wanted), *noises, strict=False):
            magnified = max((n.absolute for n in noise if not n.problem), default=0)
            if gap.absolute > tolerance.layer * gap.scale + floor + 4 * magnified:
                return f"{f'layer {name}' if name else 'the model'} ({type(module).__name__}) {gap}"
    return None


def _first_nan(wanted: Trace) -> str | None:
    name = next((name for name, arrays in wanted.layers.items() if has_nan(arrays)), None)
    return f"layer {name}" if name is not None else "the output" if has_nan(wanted.outputs) else None


def _nudged(arrays: Sequence[Array], step: float) -> list[Array]:
    signs = np.random.default_rng(0)
    return [
        x * (1 + step * signs.choice(np.array([-1, 1], np.float32), x.shape)) if step and x.dtype.kind == "f" else x
        for x in arrays
    ]


def _advice(model: nn.Module, inputs: Sequence[Array], wanted: Trace, tolerance: Tolerance) -> str:
    if not has_nan(wanted.outputs) and worst(trace(model, inputs, (), {}).outputs, wanted.outputs).absolute:
        return "The model gives other results on each run, even in evaluation mode. If it should, add --no-verify."
    if tolerance is HALF:
        return "float16 may be too narrow for this model: leave out --dtype."
    return "Try another --opset, and please report this."
