"""A model as an ONNX file, with proof."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nnconvert._errors import OutputError, UnsupportedError, UsageError, blaming
from nnconvert._formats.write.onnx import data_path, ir_version
from nnconvert._formats.write.output import staged_folder
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from nnconvert._model.graph import Graph, Port
from nnconvert._model.tensor import Shape
from nnconvert._ops.model_code import ModelCode
from nnconvert._ops.onnx.draft import Draft, exposure, from_layers, from_onnx
from nnconvert._ops.onnx.proof import Proof
from nnconvert._ops.onnx.signpost import EXPORT_USAGE, signpost
from nnconvert._ops.progress import Meter, Progress

if TYPE_CHECKING:
    from nnconvert._ops.onnx.reference import Reference

DEFAULT_OPSET = 20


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


class Runnable(NamedTuple):
    """The file's first outputs are `outputs`. `layers` names, for each layer in running order, the values it gives."""

    path: Path
    inputs: list[Port]
    outputs: list[Port]
    layers: dict[str, tuple[str, ...]]
    graph: Graph | None  # if it was built straight from the stored layers
    notes: list[str]


def export_onnx(
    checkpoint: Checkpoint, out: Path, options: OnnxOptions, *, force: bool = False, progress: Progress | None = None
) -> OnnxExport:
    """Nothing is left at `out` unless the verification passes."""
    _check(options)
    sources = [*checkpoint.contents.files, *filter(None, [options.reference])]
    with blaming(checkpoint.path), staged_folder(out.parent, force=force, inputs=sources) as stage:
        path = stage.path(out.name)
        if reference := _reference(checkpoint, options):
            options = replace(options, input_shapes=options.input_shapes or [x.shape for x in reference.inputs])
        draft = _draft(checkpoint, options, EXPORT_USAGE)
        draft.write(path, Meter(progress, draft.weight_bytes).track)
        draft, proof = _prove(path, draft, options, reference) if options.verify else (draft, None)
        written = [file for file in (path, data_path(path)) if file.exists()]
        if len(written) > 1:
            stage.path(written[1].name)
        size = sum(file.stat().st_size for file in written)
    files = [out.with_name(file.name) for file in written]
    return OnnxExport(
        "onnx", files, size, draft.opset, _values(draft.inputs), _values(draft.outputs), proof, draft.notes
    )


@contextmanager
def runnable_onnx(
    checkpoint: Checkpoint,
    input_shapes: Sequence[Shape] | None = None,
    code: ModelCode | None = None,
    *,
    usage: str = "run {} INPUT",
    expose_layers: bool = False,
) -> Iterator[Runnable]:
    """A temporary ONNX file of any model that exports. With `expose_layers`, the layers' values are outputs too.

    `usage` is the command that a refusal should suggest.
    """
    options = OnnxOptions(input_shapes, code=code or ModelCode())
    with tempfile.TemporaryDirectory(prefix="nnconvert-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        with blaming(checkpoint.path):
            draft = _draft(checkpoint, options, usage)
            if _is_repacked(checkpoint, options) and not expose_layers:
                path = checkpoint.contents.main_file
            else:
                _write_temporary(path, draft)
            if draft.witness and not draft.graph:  # torch's exporter can be silently wrong, and torch is loaded already
                draft, _ = _prove(path, draft, options)
            if expose_layers:
                with path.open("ab") as file:
                    file.write(exposure(draft))
        yield Runnable(path, draft.inputs, draft.outputs, draft.layers or draft.nodes, draft.graph, draft.notes)


def _check(options: OnnxOptions) -> None:
    if options.dtype not in (None, FLOAT32, FLOAT16):
        raise UsageError(f"an ONNX export computes in f32 or f16, not {options.dtype}. Give one of those as --dtype.")
    if options.reference and not options.verify:
        raise UsageError("--reference and --no-verify exclude each other. Give one of them.")
    if options.verify:
        from nnconvert._runtime.session import check_device

        check_device(options.device)


def _is_repacked(checkpoint: Checkpoint, options: OnnxOptions) -> bool:
    return checkpoint.format == "onnx" and options.code.model is None


def _draft(checkpoint: Checkpoint, options: OnnxOptions, usage: str) -> Draft:
    """The stored layers come first: a file's code runs only where it is both trusted and needed."""
    code, shapes = options.code, options.input_shapes
    if code.args is not None and code.model is None:
        raise UsageError("--args are the arguments of --model. Name the class too, as in --model net.py:Net.")
    if any(size < 1 for shape in shapes or () for size in shape):
        raise UsageError(
            "--input-shape takes sizes from 1 up. Give a real batch size, such as 1: the batch stays dynamic."
        )
    if _is_repacked(checkpoint, options):
        return _repacked(checkpoint, options)
    opset, dtype = DEFAULT_OPSET if options.opset is None else options.opset, options.dtype or FLOAT32
    ir_version(opset)
    if code.model is None:
        try:
            return from_layers(checkpoint, shapes, opset, dtype)
        except UnsupportedError as error:
            if not code.trust_code or checkpoint.module.framework not in ("pytorch", "torchscript"):
                raise signpost(checkpoint, error, usage) if isinstance(error, NeedsCodeError) else error from None
    from nnconvert._ops.onnx.from_code import from_code

    return from_code(checkpoint, code, shapes, opset, dtype)


def _repacked(checkpoint: Checkpoint, options: OnnxOptions) -> Draft:
    draft = from_onnx(checkpoint, options.input_shapes)
    changes = {
        "--opset": options.opset not in (None, draft.opset),
        "--dtype": options.dtype
        and any(t.dtype.kind == "float" and t.dtype != options.dtype for t in checkpoint.tensors.values()),
        "--module": checkpoint.part,
    }
    for option, is_asked in changes.items():
        if is_asked:
            raise UnsupportedError(
                f"an ONNX model is repacked as it is, here in opset {draft.opset}. Leave out {option}."
            )
    return draft


def _reference(checkpoint: Checkpoint, options: OnnxOptions) -> "Reference | None":
    if options.reference is None:
        return None
    from nnconvert._ops.onnx.reference import read_reference

    dtypes = {options.dtype, *(tensor.dtype for tensor in checkpoint.tensors.values())}
    return read_reference(options.reference, bool(dtypes & {FLOAT16, BFLOAT16}))


def _prove(path: Path, draft: Draft, options: OnnxOptions, reference: "Reference | None" = None) -> tuple[Draft, Proof]:
    """Also returns the draft that is at `path` in the end."""
    from nnconvert._ops.onnx.closeness import HALF, SINGLE
    from nnconvert._ops.onnx.verify import verify

    try:
        return draft, verify(path, draft, HALF if options.dtype == FLOAT16 else SINGLE, options.device, reference)
    except UnsupportedError as error:
        if draft.with_fixed_batch:
            fixed = draft.with_fixed_batch()
            fixed.write(path, iter)
            return _prove(path, fixed, options, reference)
        advice = "Try another --input-shape or --opset. With --no-verify, export writes it untried."
        raise UnsupportedError(f"{error.args[0]}\n{advice}") from error


def _write_temporary(path: Path, draft: Draft) -> None:
    try:
        draft.write(path, iter)
    except OSError as error:
        raise OutputError(
            f"cannot write in {path.parent.parent}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error


def _values(ports: Sequence[Port]) -> list[OnnxValue]:
    return [OnnxValue(port.name, port.dtype.name, list(port.axes)) for port in ports]
