"""A model as an ONNX file, with proof."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.write.onnx import data_path
from nnconvert._formats.write.output import staged_folder
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.needs_code import EXPORT_USAGE
from nnconvert._forward.proof import Proof
from nnconvert._forward.routes import draft_for
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from nnconvert._model.graph import Port
from nnconvert._model.tensor import Shape
from nnconvert._progress import Meter, Progress

if TYPE_CHECKING:
    from nnconvert._forward.reference import Reference


@dataclass(frozen=True)
class OnnxOptions:
    input_shapes: Sequence[Shape] | None = None
    opset: int | None = None
    dtype: DType | None = None
    code: ModelCode = field(default_factory=ModelCode)
    reference: Path | None = None
    verify: bool = True
    device: str = "cpu"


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


def export_onnx(
    checkpoint: Checkpoint, out: Path, options: OnnxOptions, *, force: bool = False, progress: Progress | None = None
) -> OnnxExport:
    """Nothing is left at `out` unless the verification passes."""
    _check(options)
    sources = [*checkpoint.contents.files, *filter(None, [options.reference])]
    with blaming(checkpoint.path), staged_folder(out.parent, force=force, inputs=sources) as stage:
        path = stage.path(out.name)
        reference, shapes, proof = _reference(checkpoint, options), options.input_shapes, None
        if reference and not shapes:
            shapes = [x.shape for x in reference.inputs]
        draft = draft_for(checkpoint, options.code, shapes, EXPORT_USAGE, options.opset, options.dtype)
        draft.write(path, Meter(progress, draft.weight_bytes).track)
        if options.verify:
            from nnconvert._forward.verify import prove

            draft, proof = prove(path, draft, options.dtype, options.device, reference)
        written = [file for file in (path, data_path(path)) if file.exists()]
        if len(written) > 1:
            stage.path(written[1].name)
        size = sum(file.stat().st_size for file in written)
    files = [out.with_name(file.name) for file in written]
    return OnnxExport(
        "onnx", files, size, draft.opset, _values(draft.inputs), _values(draft.outputs), proof, draft.notes
    )


def _check(options: OnnxOptions) -> None:
    if options.dtype not in (None, FLOAT32, FLOAT16):
        raise UsageError(f"an ONNX export computes in f32 or f16, not {options.dtype}. Give one of those as --dtype.")
    if options.reference and not options.verify:
        raise UsageError("--reference and --no-verify exclude each other. Give one of them.")
    if options.verify:
        from nnconvert._runtime.session import check_device

        check_device(options.device)


def _reference(checkpoint: Checkpoint, options: OnnxOptions) -> "Reference | None":
    if options.reference is None:
        return None
    from nnconvert._forward.reference import read_reference

    dtypes = {options.dtype, *(tensor.dtype for tensor in checkpoint.tensors.values())}
    return read_reference(options.reference, bool(dtypes & {FLOAT16, BFLOAT16}))


def _values(ports: Sequence[Port]) -> list[OnnxValue]:
    return [OnnxValue(port.name, port.dtype.name, list(port.axes)) for port in ports]
