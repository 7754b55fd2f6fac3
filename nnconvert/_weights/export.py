"""Exports weights as safetensors, .pth or .npz, in one file or in Hugging Face shards."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import UnsupportedError
from nnconvert._formats.write.output import Stage, staged_folder
from nnconvert._formats.write.paths import replace_earlier_weights
from nnconvert._formats.write.stream import Track
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import DType
from nnconvert._model.tensor import Tensor, find_ties
from nnconvert._progress import Meter, Progress
from nnconvert._weights.overflows import Overflows
from nnconvert._weights.rename import leftover_prefix, rename_weights
from nnconvert._wording import listing

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class WeightOptions:
    dtype: DType | None = None
    strip_prefix: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    first_tied_only: bool = False
    max_shard_bytes: int | None = None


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
    checkpoint: Checkpoint, out: Path, to: str, options: WeightOptions, *, force: bool, progress: Progress | None
) -> WeightExport:
    notes: list[str] = []
    overflows = Overflows()
    tensors = _writable(checkpoint, options, notes)
    stored = {id(tensor.storage): tensor.storage.nbytes for tensor in tensors.values() if tensor.storage}
    _limits.EXPANDED_BYTES.check(sum(tensor.nbytes for tensor in tensors.values()) - sum(stored.values()))
    checkpoint = rename_weights(checkpoint.with_tensors(tensors), options.strip_prefix, options.rename, notes)
    notes += leftover_prefix(checkpoint.tensors)
    if options.dtype:
        from nnconvert._weights.cast import cast_weights

        checkpoint = cast_weights(checkpoint, options.dtype, overflows)

    tensors = checkpoint.tensors
    shards = _split(tensors, out, options.max_shard_bytes)
    meter = Meter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    with staged_folder(out.parent, force=force, inputs=checkpoint.contents.files) as stage:
        paths = [stage.path(name) for name in shards]
        if options.max_shard_bytes:
            paths += _write_index(stage, out, shards, notes)
        replace_earlier_weights(stage, out.name, is_sharded=len(shards) > 1)
        for path, shard in zip(paths, shards.values(), strict=False):
            write_weights(path, to, shard, checkpoint, meter.track)
    if overflows:
        notes.append(f"{overflows.note(str(options.dtype))}; bf16 holds more")
    files = [out.with_name(path.name) for path in paths]
    size = sum(file.stat().st_size for file in files)
    return WeightExport(to, files, checkpoint.key, len(tensors), size, dict(overflows), notes)


def write_weights(path: Path, to: str, tensors: Tensors, origin: Checkpoint, track: Track) -> None:
    """From one safetensors file to another, the metadata is kept."""
    if to == "safetensors":
        from nnconvert._formats.write.safetensors import write_safetensors

        write_safetensors(path, tensors, origin.contents.portable_metadata, track)
    elif to == "pth":
        from nnconvert._formats.write.pth import write_pth

        write_pth(path, tensors, track)
    else:
        from nnconvert._formats.write.npz import write_npz

        write_npz(path, tensors, track)


def _writable(checkpoint: Checkpoint, options: WeightOptions, notes: list[str]) -> Tensors:
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.storage is not None}
    if not tensors:
        hint = f" It holds {listing(list(checkpoint.others))}: see --key and --all." if checkpoint.others else ""
        raise UnsupportedError(f"it holds no tensors with values, so there are no weights to export.{hint}")
    if without_data := [name for name in checkpoint.tensors if name not in tensors]:
        notes.append(f"left out, as they were saved with no data (on the meta device): {listing(without_data)}")
    for name, tensor in tensors.items():
        if tensor.dtype.kind == "packed":
            raise UnsupportedError(
                f"{name} is {tensor.dtype}, a quantized or packed type that nnconvert cannot convert. "
                "Use the model's F16 or F32 file, or pick other tensors with --match."
            )
        if tensor.dtype.kind == "quantized" and not options.dtype:
            raise UnsupportedError(f"{name} is quantized ({tensor.dtype}). Add --dtype f32 to write its real values.")
    if quantized := [name for name, tensor in tensors.items() if tensor.quantization]:
        notes.append(f"quantized tensors are written as {options.dtype}: {listing(quantized)}")
    if sparse := [name for name, tensor in tensors.items() if tensor.layout != "strided"]:
        notes.append(f"sparse tensors are written dense: {listing(sparse)}")
    if options.first_tied_only and (ties := find_ties(tensors)):
        notes.append(f"left out: {listing([f'{name} (tied to {owner})' for name, owner in ties.items()], 3)}")
        return {name: tensor for name, tensor in tensors.items() if name not in ties}
    return tensors


def _split(tensors: Tensors, out: Path, most_bytes: int | None) -> dict[str, Tensors]:
    """The files to write. As in transformers, a model that fits one shard is one plain file."""
    shards: list[Tensors] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if most_bytes and shards[-1] and size + tensor.nbytes > most_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {out.name: tensors}
    return {f"{out.stem}-{n:05}-of-{len(shards):05}{out.suffix}": shard for n, shard in enumerate(shards, 1)}


def _write_index(stage: Stage, out: Path, shards: dict[str, Tensors], notes: list[str]) -> list[Path]:
    if not out.with_name("config.json").exists():
        notes.append("transformers also needs the model's config.json in that folder")
    if len(shards) == 1:
        notes.append("the weights fit one shard, so there is one file and no index")
        return []
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    index_path = stage.path(f"{out.name}.index.json")
    index_path.write_bytes(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode())
    return [index_path]
