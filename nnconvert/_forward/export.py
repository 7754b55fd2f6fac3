"""A model as an ONNX file, with proof."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.write.onnx import data_path, ir_version
from nnconvert._formats.write.output import Stage, staged_folder
from nnconvert._forward.built_model import ModelOrigin
from nnconvert._forward.forward import Forward, OnnxRequest
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.onnx_model import OnnxModel, check_fit, count_nodes, temporary_file, write
from nnconvert._forward.passes import Samples, apply_passes
from nnconvert._forward.proof import WORDINGS, Changes, Proof
from nnconvert._forward.resolve import resolve
from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from nnconvert._model.graph import Port
from nnconvert._model.notes import GuessNote
from nnconvert._progress import Meter, Progress

if TYPE_CHECKING:
    from nnconvert._forward.reference import ReferenceRun
    from nnconvert._model.arrays import Array


@brief
@dataclass(frozen=True)
class OnnxValue:
    """An input or output. An axis is a size, a symbol, or None for one that varies with the input."""

    name: str
    dtype: str
    shape: list[int | str | None]


@brief
@dataclass(frozen=True)
class OnnxPart:
    """One of several graphs that an export wrote, such as an encoder. The fields are those of an `OnnxExport`."""

    files: list[Path]
    bytes: int
    opset: int
    inputs: list[OnnxValue]
    outputs: list[OnnxValue]
    proof: Proof | None
    fixed_at_guess: bool
    changes: Changes | None


@brief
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
    changes: Changes | None = None  # where passes changed the model
    parts: list[OnnxPart] = field(default_factory=list)  # each graph, where there are several


def export_onnx(
    checkpoint: Checkpoint,
    out: Path,
    code: ModelCode,
    request: OnnxRequest,
    *,
    reference: Path | None = None,
    force: bool = False,
    progress: Progress | None = None,
    in_folder: bool = False,
) -> OnnxExport:
    """Nothing is left at `out` unless the verification passes.

    `in_folder` if only the folder of `out` was asked for, so that the model's library names the files.
    """
    _check(request, reference)
    sources = [*checkpoint.contents.files, *filter(None, [reference])]
    sources += request.calibrate.files if request.calibrate else []
    with blaming(checkpoint.path), staged_folder(out.parent, force=force, inputs=sources) as stage:
        if not in_folder:
            stage.path(out.name)  # refuses a name that is taken before any long work
        recorded = _read_reference(checkpoint, reference, request.dtype) if reference else None
        inputs = recorded.completing(request.inputs) if recorded else request.inputs
        forward = resolve(checkpoint, code, "export {} --onnx", inputs, progress)
        if request.opset is not None and request.opset != checkpoint.contents.metadata.get("opset"):
            ir_version(request.opset)  # refuses an unknown opset before any long work
        planned = (in_folder and forward.library_files(request)) or {out.name: (forward, request)}
        if len(planned) > 1 and (recorded or request.calibrate):
            raise UsageError("--reference and --calibrate serve one graph. Write that with -o FILE.onnx.")
        for name in planned:
            stage.path(name)
        parts = [_export_file(stage, name, *plan, recorded, progress) for name, plan in planned.items()]
        result = parts[0] if len(parts) == 1 else _joined(parts)
        notes = [] if checkpoint.match is None else ["match was not applied, since a graph needs all of its tensors."]
        if in_folder and checkpoint.contents.folder:
            from nnconvert._formats.write.companions import copy_companions

            copy_companions(stage, checkpoint.contents, notes)
    return replace(result, notes=[*result.notes, *notes])


def _export_file(
    stage: Stage,
    name: str,
    forward: Forward,
    request: OnnxRequest,
    recorded: "ReferenceRun | None",
    progress: Progress | None,
) -> OnnxExport:
    path = stage.path(name)
    for_route = replace(request, inputs=recorded.completing(request.inputs)) if recorded else request
    model, changes = _write(forward, forward.onnx_model(for_route), path, request, recorded, progress)
    written = [file for file in (path, data_path(path)) if file.exists()]
    if len(written) > 1:
        stage.path(written[1].name)
    files, size = [stage.folder / file.name for file in written], sum(file.stat().st_size for file in written)
    inputs, outputs = _values(model.inputs), _values(model.outputs)
    is_fixed = not request.inputs and _is_fixed_at_guess(model)
    return OnnxExport(
        "onnx", files, size, model.opset, inputs, outputs, model.proof, model.notes, forward.origin, is_fixed, changes
    )


def _joined(parts: list[OnnxExport]) -> OnnxExport:
    """The first part's inputs, the last one's outputs, and the weakest proof."""
    proofs = [part.proof for part in parts if part.proof]
    return replace(
        parts[0],
        files=[file for part in parts for file in part.files],
        bytes=sum(part.bytes for part in parts),
        outputs=parts[-1].outputs,
        proof=max(proofs, key=lambda proof: (proof.level == "shapes", proof.error or 0), default=None),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        changes=None,
        parts=[OnnxPart(*(getattr(part, kept.name) for kept in fields(OnnxPart))) for part in parts],
    )


def _write(
    forward: Forward,
    model: OnnxModel,
    path: Path,
    request: OnnxRequest,
    recorded: "ReferenceRun | None",
    progress: Progress | None,
) -> tuple[OnnxModel, Changes | None]:
    """The route's model is verified as it is. What the passes make of it is then compared with that one."""
    samples = _samples(request, recorded)
    changed = apply_passes(model, forward, request, samples)
    size = sum(tensor.nbytes for tensor in changed.model.weights.values())
    write(changed.model, path, Meter(progress, size).track)
    if not changed.passes:
        return _with_reference(_verified(forward, model, path, request), path, recorded), None
    with temporary_file(model) as unchanged:
        size = sum(file.stat().st_size for file in unchanged.parent.iterdir())
        changes = Changes(changed.passes, count_nodes(model), count_nodes(changed.model), size)
        if not request.verify:
            return changed.model, changes
        verified = model if forward.is_onnx else _verified(forward, model, unchanged, request)
    from nnconvert._forward.passes.compare import compare_with_original

    notes = [*verified.notes, *changed.model.notes[len(model.notes) :]]
    proof = changed.original.proof if forward.is_onnx else _proof_at(verified, request.take_outputs)
    original = replace(changed.original, proof=proof)
    if recorded:
        with temporary_file(original) as unchanged:
            ran = Proof(WORDINGS["shapes"], [], 0, None, request.device)
            original = _with_reference(replace(original, proof=proof or ran), unchanged, recorded)
    changed = changed._replace(model=replace(changed.model, notes=notes), original=original)
    return compare_with_original(changed, path, changes, samples, request.device)


def _verified(forward: Forward, model: OnnxModel, path: Path, request: OnnxRequest) -> OnnxModel:
    if model.proof or not request.verify:
        return model
    from nnconvert._forward.verify import verify

    return verify(model, path, forward.reference_model, request.device, forward.import_framework)


def _with_reference(model: OnnxModel, path: Path, recorded: "ReferenceRun | None") -> OnnxModel:
    if not recorded or not model.proof:
        return model
    from nnconvert._forward.reference import compare_with_reference

    return replace(model, proof=compare_with_reference(model, path, recorded, model.proof))


def _proof_at(model: OnnxModel, taken: Sequence[str]) -> Proof | None:
    """Its proof, as far as that speaks for the values that were taken. Keras shows only a model's outputs."""
    if not model.proof or model.proof.layers_compared or not model.graph:
        return model.proof
    if {port.name for port in model.outputs}.issuperset(taken):
        return model.proof
    return replace(model.proof, wording=WORDINGS["shapes"], level="shapes", error=None)


def _samples(request: OnnxRequest, recorded: "ReferenceRun | None") -> Samples | None:
    """Those of --calibrate, and the reference's input."""

    def for_model(model: OnnxModel) -> Iterator[Sequence["Array"]]:
        from nnconvert._forward.batches import whole_batches
        from nnconvert._model.arrays import numpy_dtype

        if request.calibrate:
            ports = model.sample_ports
            if request.calibrate.images:
                request.calibrate.images.fit(ports, ports[0].shape if request.inputs else None, False)
            yield from whole_batches(request.calibrate.blocks(ports, []), ports)
        if recorded:
            check_fit(model.inputs, [x.shape for x in recorded.inputs], "the reference")
            yield [x.astype(numpy_dtype(port.dtype)) for port, x in zip(model.inputs, recorded.inputs, strict=True)]

    return for_model if request.calibrate or recorded else None


def _is_fixed_at_guess(model: OnnxModel) -> bool:
    """A vector of features has the one size that its weights allow. A picture or a sequence may not."""
    open_ended = [port for port in model.inputs if len(port.axes) > (2 if port.dtype.kind == "float" else 1)]
    is_guess = any(isinstance(note, GuessNote) for note in model.notes)
    return is_guess and any(all(isinstance(axis, int) for axis in port.axes[1:]) for port in open_ended)


def _check(request: OnnxRequest, reference: Path | None) -> None:
    if request.dtype not in (None, FLOAT32, FLOAT16, INT8):
        raise UsageError(f"an ONNX export computes in f32 or f16, or int8, not {request.dtype}. Change --dtype.")
    if request.keep_io_types and request.dtype not in (FLOAT16, INT8):
        raise UsageError("--keep-io-types serves --dtype f16. Add that flag.")
    if request.calibrate and request.dtype not in (FLOAT16, INT8):
        raise UsageError("--calibrate serves --dtype int8 or f16. Add one of them.")
    names = [*request.output_names, *(spec.name or "" for spec in request.inputs or ())]
    for text in (*names, *request.metadata, *request.metadata.values()):
        if re.search("[\ud800-\udfff]", text):  # how Python holds an argument's bytes that are no UTF-8
            raise UsageError(f"{text[:40]!r} is not UTF-8 text, which is all that ONNX holds. Type it otherwise.")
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
