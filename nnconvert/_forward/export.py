"""A model as an ONNX file, with proof."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.write.onnx import data_path, ir_version
from nnconvert._formats.write.output import staged_folder
from nnconvert._forward.built_model import ModelOrigin
from nnconvert._forward.forward import OnnxRequest
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.onnx_model import OnnxModel, write
from nnconvert._forward.proof import Proof
from nnconvert._forward.resolve import resolve
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from nnconvert._model.graph import Port
from nnconvert._model.notes import GuessNote
from nnconvert._progress import Meter, Progress

if TYPE_CHECKING:
    from nnconvert._forward.reference import ReferenceRun


@dataclass(frozen=True)
class OnnxValue:
    """An input or output. An axis is a size, a symbol, or None for one that varies with the input."""

    name: str
    dtype: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class OnnxExport:
    """`files` is the model, then its external data if any. `proof` is None if verification was skipped."""

    format: str
    files: list[Path]
    bytes: int
    opset: int
    inputs: list[OnnxValue]
    outputs: list[OnnxValue]
    proof: Proof | None
    notes: list[str]
    model: ModelOrigin | None = None  # where code was searched for it
    fixed_at_guess: bool = False  # the input's size was guessed, and the file takes no other


def export_onnx(
    checkpoint: Checkpoint,
    out: Path,
    code: ModelCode,
    request: OnnxRequest,
    *,
    reference: Path | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> OnnxExport:
    """Nothing is left at `out` unless the verification passes."""
    _check(request, reference)
    if checkpoint.match is not None:
        raise UsageError("--match picks tensors, and a graph needs all of its own. Use --module for a part.")
    sources = [*checkpoint.contents.files, *filter(None, [reference])]
    with blaming(checkpoint.path), staged_folder(out.parent, force=force, inputs=sources) as stage:
        path = stage.path(out.name)
        recorded = _read_reference(checkpoint, reference, request.dtype) if reference else None
        if recorded:
            request = replace(request, inputs=recorded.completing(request.inputs))
        forward = resolve(checkpoint, code, "export {} --onnx", request.inputs, progress)
        if request.opset is not None and not forward.onnx_file:
            ir_version(request.opset)  # refuses an unknown opset before any long work
        model = forward.onnx_model(request)
        write(model, path, Meter(progress, sum(tensor.nbytes for tensor in model.weights.values())).track)
        if request.verify and not model.proof:
            from nnconvert._forward.verify import verify

            model = verify(model, path, forward.reference_model, request.device, request.dtype == FLOAT16)
        if recorded and model.proof:
            from nnconvert._forward.reference import compare_with_reference

            model = replace(model, proof=compare_with_reference(model, path, recorded, model.proof))
        written = [file for file in (path, data_path(path)) if file.exists()]
        if len(written) > 1:
            stage.path(written[1].name)
        size = sum(file.stat().st_size for file in written)
    files = [out.with_name(file.name) for file in written]
    inputs, outputs = _values(model.inputs), _values(model.outputs)
    is_fixed = not request.inputs and _is_fixed_at_guess(model)
    return OnnxExport(
        "onnx", files, size, model.opset, inputs, outputs, model.proof, model.notes, forward.origin, is_fixed
    )


def _is_fixed_at_guess(model: OnnxModel) -> bool:
    """A vector of features has the one size that its weights allow. A picture or a sequence may not."""
    open_ended = [port for port in model.inputs if len(port.axes) > (2 if port.dtype.kind == "float" else 1)]
    is_guess = any(isinstance(note, GuessNote) for note in model.notes)
    return is_guess and any(all(isinstance(axis, int) for axis in port.axes[1:]) for port in open_ended)


def _check(request: OnnxRequest, reference: Path | None) -> None:
    if request.dtype not in (None, FLOAT32, FLOAT16):
        raise UsageError(f"an ONNX export computes in f32 or f16, not {request.dtype}. Give one of those as --dtype.")
    if reference and not request.verify:
        raise UsageError("--reference and --no-verify exclude each other. Give one of them.")
    if request.verify:
        from nnconvert._runtime.session import check_device

        check_device(request.device)


def _read_reference(checkpoint: Checkpoint, path: Path, dtype: DType | None) -> "ReferenceRun":
    from nnconvert._forward.reference import read_reference

    dtypes = {dtype, *(tensor.dtype for tensor in checkpoint.tensors.values())}
    return read_reference(path, bool(dtypes & {FLOAT16, BFLOAT16}))


def _values(ports: Sequence[Port]) -> list[OnnxValue]:
    return [OnnxValue(port.name, port.dtype.name, list(port.axes)) for port in ports]
