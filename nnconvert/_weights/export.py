"""Exports weights as safetensors, .pth or .npz, in one file or in Hugging Face shards."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import UnsupportedError
from nnconvert._formats.write.file_plan import plan_files
from nnconvert._formats.write.output import Stage, staged_folder
from nnconvert._formats.write.paths import name_after_source
from nnconvert._formats.write.stream import Track
from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import DType
from nnconvert._model.tensor import Tensor, find_ties
from nnconvert._progress import Meter, Progress
from nnconvert._weights.dequantize import check_placeholders, find_packing, with_scales
from nnconvert._weights.overflows import Overflows
from nnconvert._weights.rename import leftover_prefix, rename_weights
from nnconvert._weights.state_dict import extra_state_notes, module_versions
from nnconvert._wording import listing

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class WeightOptions:
    dtype: DType | None = None
    strip_prefix: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    first_tied_only: bool = False
    max_shard_bytes: int | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)


@brief
@dataclass(frozen=True)
class WeightExport:
    format: str
    files: list[Path]  # shards first, then their index
    key: str | None
    tensors: int
    bytes: int  # of all the files together
    overflows: dict[str, int]  # for each tensor, how many values the new dtype could not hold
    notes: list[str]


def export_weights(
    checkpoint: Checkpoint,
    out: Path,
    to: str,
    options: WeightOptions,
    *,
    force: bool,
    progress: Progress | None,
    fills_folder: bool = False,
) -> WeightExport:
    """With `fills_folder`, the folder of `out` gets all that goes with the model, and a pipeline keeps its parts."""
    notes: list[str] = []
    overflows = Overflows()
    notes += extra_state_notes(checkpoint)
    stored_form, checkpoint = checkpoint, _decodable(checkpoint, notes) if options.dtype else checkpoint
    stale = () if checkpoint is stored_form else ("quantization_config",)
    tensors = _writable(checkpoint, options, notes)
    stored = {id(tensor.storage): tensor.storage.nbytes for tensor in tensors.values() if tensor.storage}
    _limits.EXPANDED_BYTES.check(sum(tensor.nbytes for tensor in tensors.values()) - sum(stored.values()))
    checkpoint = rename_weights(checkpoint.with_tensors(tensors), options.strip_prefix, options.rename, notes)
    notes += leftover_prefix(checkpoint.tensors)
    versions = module_versions(checkpoint, dict(zip(tensors, checkpoint.tensors, strict=True))) if to == "pth" else {}
    if options.dtype:
        from nnconvert._weights.cast import cast_weights

        checkpoint = cast_weights(checkpoint, options.dtype, overflows)

    tensors = checkpoint.tensors
    meter = Meter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    with staged_folder(out.parent, force=force, inputs=checkpoint.contents.files) as stage:
        plan = plan_files(
            stage, checkpoint, out.name, to, options.max_shard_bytes, notes, fills_folder=fills_folder, stale=stale
        )
        for name, shard in plan.items():
            if shard is not None:
                write_weights(stage.path(name), to, shard, checkpoint, versions, meter.track, options.metadata)
        if fills_folder and to == "pth" and not options.max_shard_bytes and list(plan) == [out.name]:
            _link(stage, out.name, name_after_source(checkpoint, to))
    if overflows:
        notes.append(f"{overflows.note(str(options.dtype))}; bf16 holds more")
    files = [out.parent / name for name in plan]
    size = sum(file.stat().st_size for file in files)
    return WeightExport(to, files, checkpoint.key, len(tensors), size, dict(overflows), notes)


def _link(stage: Stage, name: str, other: str) -> None:
    """A second name for a file. Programs rely on FOLDER.pth, and its library on a name of its own."""
    if other != name:
        try:
            stage.path(other).hardlink_to(stage.path(name))
        except OSError:  # FAT has no links
            shutil.copyfile(stage.path(name), stage.path(other))


def write_weights(
    path: Path,
    to: str,
    tensors: Tensors,
    origin: Checkpoint,
    versions: Mapping[str, int],
    track: Track,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """From one safetensors file to another, the metadata is kept. `metadata` wins over it."""
    if to == "safetensors":
        from nnconvert._formats.write.safetensors import write_safetensors

        entries = {**origin.contents.portable_metadata, "format": "pt", **(metadata or {})}
        write_safetensors(path, tensors, entries, track)
    elif to == "pth":
        from nnconvert._formats.write.pth import write_pth

        write_pth(path, tensors, versions, track)
    else:
        from nnconvert._formats.write.npz import write_npz

        write_npz(path, tensors, track)


def _decodable(checkpoint: Checkpoint, notes: list[str]) -> Checkpoint:
    """The checkpoint with its scales in force, provided that all its weights have real values."""
    if packing := find_packing(checkpoint):
        raise UnsupportedError(f"{packing.problem}. Leave --dtype out to keep their bytes, or use the original model.")
    scaled = with_scales(checkpoint)
    if scaled is not checkpoint:
        notes.append("the scales were multiplied in and left out, so load it with no quantization_config")
    return scaled


def _writable(checkpoint: Checkpoint, options: WeightOptions, notes: list[str]) -> Tensors:
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.storage is not None}
    if not tensors:
        hint = f" It holds {listing(list(checkpoint.others))}: see --key and --all." if checkpoint.others else ""
        raise UnsupportedError(f"it holds no tensors with values, so there are no weights to export.{hint}")
    check_placeholders(tensors, notes)
    if checkpoint.contents.read_conversions:
        notes.append("the values stay as this format's converter left them; copy undoes its changes for transformers")
    if without_data := [name for name in checkpoint.tensors if name not in tensors]:
        notes.append(f"left out, as they were saved with no data (on the meta device): {listing(without_data)}")
    for name, tensor in tensors.items():
        if tensor.dtype.kind == "packed" and not tensor.is_quantized:
            raise UnsupportedError(
                f"{name} is {tensor.dtype}, a quantized or packed type that nnconvert cannot convert. "
                "Use the model's F16 or F32 file, or pick other tensors with --match."
            )
        if tensor.dtype.kind in ("quantized", "packed") and not options.dtype:
            raise UnsupportedError(f"{name} is quantized ({tensor.dtype}). Add --dtype f32 to write its real values.")
    if quantized := [name for name, tensor in tensors.items() if tensor.is_quantized]:
        notes.append(f"quantized tensors are written as {options.dtype}: {listing(quantized)}")
    if sparse := [name for name, tensor in tensors.items() if tensor.layout != "strided"]:
        notes.append(f"sparse tensors are written dense: {listing(sparse)}")
    if options.first_tied_only and (ties := find_ties(tensors)):
        notes.append(f"left out: {listing([f'{name} (tied to {owner})' for name, owner in ties.items()], 3)}")
        return {name: tensor for name, tensor in tensors.items() if name not in ties}
    return tensors
