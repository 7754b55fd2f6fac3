"""The user's own recorded forward pass: an .npz of input0.. and output0.."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnconvert._errors import MismatchError, UsageError, blaming
from nnconvert._formats.detect import read_contents
from nnconvert._forward.closeness import gaps, has_nan
from nnconvert._forward.onnx_model import OnnxModel, check_fit
from nnconvert._forward.proof import WORDINGS, Proof
from nnconvert._forward.ranked_rows import in_order_of
from nnconvert._model.arrays import Array, numpy_dtype, to_array
from nnconvert._model.dtype import BY_NAME, FLOAT32
from nnconvert._model.inputs import InputSpec
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.session import Session
from nnconvert._wording import listing, plural

# Wider than against PyTorch, since other hardware may have computed the reference.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_NAME = re.compile(r"(input|output)_?(\d{0,9})", re.IGNORECASE)


class ReferenceRun(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    tolerance: float  # as a share of the largest expected value

    def completing(self, typed: Sequence[InputSpec] | None) -> list[InputSpec]:
        """The typed inputs, with what this run shows of their shapes and dtypes."""
        if typed and len(typed) != len(self.inputs):
            return list(typed)
        specs = typed or [InputSpec(None, array.shape) for array in self.inputs]
        return [spec if spec.dtype else _like(spec, array) for spec, array in zip(specs, self.inputs, strict=True)]


def _like(spec: InputSpec, array: Array) -> InputSpec:
    dtype = BY_NAME[array.dtype.name]
    if dtype.kind not in ("int", "uint", "bool") or not array.size:
        return spec._replace(dtype=FLOAT32)
    return spec._replace(dtype=dtype, index_range=(int(array.min()), int(array.max())))


def read_reference(path: Path, is_half: bool) -> ReferenceRun:
    """`is_half` if the export, or the model that the reference came from, computes in 16 bits."""
    root = read_contents(path).root
    arrays = {str(name): t for name, t in root.items() if isinstance(t, Tensor)} if isinstance(root, dict) else {}
    named = [(match[1].lower(), int(match[2] or 0), name) for name in arrays if (match := _NAME.fullmatch(name))]
    sides = [sorted((number, name) for side, number, name in named if side == wanted) for wanted in ("input", "output")]
    if not all(side and [number for number, _ in side] == list(range(len(side))) for side in sides):
        with blaming(path):
            raise UsageError(
                f"a reference holds input0.. and output0.., and this has {listing(list(arrays)) or 'no arrays'}.\n"
                "Save it with numpy.savez(path, input0=x, output0=y)."
            )
    inputs, outputs = ([to_array(arrays[name]) for _, name in side] for side in sides)
    if has_nan(outputs):
        with blaming(path):
            raise UsageError("the reference's outputs hold NaN, which would prove nothing. Record another input.")
    if not any(array.size for array in outputs):
        with blaming(path):
            raise UsageError("the reference's outputs are empty, which would prove nothing. Record another input.")
    return ReferenceRun(inputs, outputs, _HALF_TOLERANCE if is_half else _TOLERANCE)


def compare_with_reference(model: OnnxModel, path: Path, reference: ReferenceRun, proof: Proof) -> Proof:
    """`proof`, raised to the level of the reference."""
    check_fit(model.inputs, [array.shape for array in reference.inputs], "the reference")
    if len(reference.outputs) != len(model.outputs):
        count = plural(len(model.outputs), "output")
        raise UsageError(f"the model has {count}, and the reference gives {len(reference.outputs)}.")
    inputs = [x.astype(numpy_dtype(port.dtype)) for port, x in zip(model.inputs, reference.inputs, strict=True)]
    outputs = Session(path, proof.device, for_few_runs=True).run(inputs)
    found = gaps(in_order_of(reference.outputs, outputs, model.outputs), reference.outputs)
    for port, gap in zip(model.outputs, found, strict=True):
        if gap.relative > reference.tolerance:
            aside = " It does match PyTorch." if proof.level == "torch" else ""
            raise MismatchError(
                f"the export differs from your reference: {port.name} {gap}.{aside}\n"
                "No file was written. Check that the reference comes from these weights, in evaluation mode."
            )
    return replace(proof, wording=WORDINGS["reference"], level="reference", error=max(gap.relative for gap in found))
