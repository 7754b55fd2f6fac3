"""Which files new weights go to: one, Hugging Face shards with their index, or the parts of a pipeline."""

import json
from collections.abc import Collection
from pathlib import PurePosixPath

from nnconvert._errors import UsageError
from nnconvert._formats.hub_names import ADAPTER, hub_name, index_name
from nnconvert._formats.write.companions import copy_companions
from nnconvert._formats.write.output import Stage
from nnconvert._formats.write.paths import library_name, replace_earlier_weights
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing

Tensors = dict[str, Tensor]


def plan_files(
    stage: Stage,
    checkpoint: Checkpoint,
    name: str,
    to: str,
    shard_bytes: int | None,
    notes: list[str],
    *,
    fills_folder: bool,
    stale: Collection[str] = (),
) -> dict[str, Tensors | None]:
    """The tensors to write under each name; None for an index, which is written here. All names are checked.

    With `fills_folder` the stage also gets what goes with the model, and a pipeline's parts go to their sub-folders.
    A config loses its `stale` keys.
    """
    has_parts = fills_folder and checkpoint.contents.parts and to != "npz"
    models = _by_part(checkpoint, to) if has_parts else {name: checkpoint.tensors}
    plan: dict[str, Tensors | None] = {}
    for file, tensors in models.items():
        shards = _split(tensors, PurePosixPath(file), shard_bytes)
        for shard in shards:
            stage.path(shard)
        plan |= shards
        if len(shards) > 1:
            plan[_write_index(stage, file, shards, notes)] = None
        replace_earlier_weights(stage, file, is_sharded=len(shards) > 1)
    if fills_folder:
        copy_companions(stage, checkpoint.contents, notes, stale=stale)
        notes += _loading_notes(checkpoint, name)
    if shard_bytes and not has_parts:
        if "config.json" not in stage and not (stage.folder / "config.json").exists():
            notes.append("transformers also needs the model's config.json in that folder")
        if len(plan) == 1:
            notes.append("the weights fit one shard, so there is one file and no index")
    return plan


def _by_part(checkpoint: Checkpoint, to: str) -> dict[str, Tensors]:
    files = {part: f"{part}/{library_name(contents, to)}" for part, contents in checkpoint.contents.parts.items()}
    by_file: dict[str, Tensors] = {}
    for name, tensor in checkpoint.tensors.items():
        part = next((part for part in files if name.startswith(f"{part}.")), None)
        if part is None:
            raise UsageError(f"{name} starts with none of the parts {listing(list(files))}. Name a file with -o.")
        by_file.setdefault(files[part], {})[name.removeprefix(f"{part}.")] = tensor
    return by_file


def _split(tensors: Tensors, file: PurePosixPath, most_bytes: int | None) -> dict[str, Tensors]:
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
        return {str(file): tensors}
    stem = file.with_suffix("")
    return {f"{stem}-{n:05}-of-{len(shards):05}{file.suffix}": shard for n, shard in enumerate(shards, 1)}


def _write_index(stage: Stage, file: str, shards: dict[str, Tensors], notes: list[str]) -> str:
    if (known := hub_name(file)) and known.family == ADAPTER:
        notes.append("PEFT loads no shards. For PEFT, leave --max-shard-size out")
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {name: PurePosixPath(path).name for path, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    stage.path(index_name(file)).write_bytes(json.dumps(index, indent=2).encode())
    return index_name(file)


def _loading_notes(checkpoint: Checkpoint, name: str) -> list[str]:
    """Where the config and the new weights part ways."""
    notes = []
    if (known := hub_name(name)) and known.variant:
        notes.append(f"the weights keep their variant's name, so load them with variant={known.variant!r}")
    if not (config := checkpoint.contents.config):
        return notes
    if checkpoint.part:
        notes.append(f"config.json describes the whole model, and the weights are those of {checkpoint.part} alone")
    stated = config.get("dtype") or config.get("torch_dtype")
    floats = {tensor.dtype.name for tensor in checkpoint.tensors.values() if tensor.dtype.kind == "float"}
    if isinstance(stated, str) and floats and stated not in floats:
        notes.append(f"config.json says {stated}, so from_pretrained casts to that unless it is given a dtype")
    return notes
