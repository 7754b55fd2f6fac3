"""Finds the model in a folder: an unzipped or distributed checkpoint, a Hugging Face model, or one model file."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UsageError
from nnconvert._formats.foreign import refuse_foreign_folder
from nnconvert._formats.table import FORMATS
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source
from nnconvert._wording import listing

MODEL_SUFFIXES = tuple(suffix for row in FORMATS for suffix in row.suffixes)
# What trainers and tokenizers save beside a model, under the same extensions.
_SIDE_FILE = re.compile(
    r"training_args\.bin|(.*\.)?(optimizer|scheduler|scaler|rng_state|random_states|pytorch_variables)(_\d+)?\.\w+"
    r"|.*(tokenizer|spiece|sentencepiece|spm).*\.model"
)
# In the order in which transformers and diffusers look for them.
_HUB_NAMES = tuple(
    name + index
    for name in (
        *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    )
    for index in ("", ".index.json")
)


def read_folder(folder: Source, read_entry: Callable[[Source], Contents]) -> Contents:
    """The model in `folder`. `read_entry` reads the file or the sub-folder that is picked."""
    from nnconvert._formats.pytorch.containers import read_directory

    if contents := read_directory(folder):
        return contents
    entries = _visible(folder)
    files = [path for path, entry in entries.items() if not entry.is_folder()]
    if candidates := likeliest_models(files):
        contents = read_entry(entries[_only(candidates)])
        contents.metadata = contents.metadata | _config(folder)
        if left := [path.name for path in model_files(files) if path not in contents.files + candidates]:
            contents.notes.append(f"read {candidates[0].name}; the folder also holds {listing(left, 3)}")
        return contents
    refuse_foreign_folder([path.name for path in entries])
    if (folder / "snapshots").is_folder():
        return read_entry(_cached_snapshot(folder))
    subfolders = [entry for entry in entries.values() if entry.is_folder() and not entry.is_link()]
    if len(subfolders) == 1:
        return read_folder(subfolders[0], read_entry)
    if not entries:
        raise UnreadableError("this folder is empty. Name a model file, or the folder that holds it.")
    names = listing([path.name for path in entries])
    raise UnreadableError(f"it holds no model file, only: {names}. Name the file with the weights, or download it.")


def visible_entries(folder: Path) -> list[Path]:
    return list(_visible(Source(folder)))


def _visible(folder: Source) -> dict[Path, Source]:
    """The folder's entries, without hidden files and the litter that macOS adds to archives."""
    return {entry.shown_as: entry for entry in folder.entries() if not entry.name.startswith((".", "__MACOSX"))}


def model_files(files: Iterable[Path]) -> list[Path]:
    """The files named as models are, a set of shards counting as its index. Their content is not looked at."""
    names = {path: path.name.lower().removesuffix(".gz") for path in files}
    found = [path for path, name in names.items() if name.endswith(MODEL_SUFFIXES) and not _SIDE_FILE.fullmatch(name)]
    if any(names[path].endswith(".index.json") for path in found):
        return [path for path in found if "-of-" not in names[path]]
    return found


def likeliest_models(files: Iterable[Path]) -> list[Path]:
    """Of the files in a folder or an archive, the model; or the several that might be."""
    found = model_files(files)
    by_name = {path.name.lower(): path for path in found}
    if len({path.parent for path in found}) == 1 and (usual := [name for name in _HUB_NAMES if name in by_name]):
        return [by_name[usual[0]]]
    if shards := [path.name for path in found if "-of-0" in path.name]:
        raise UnreadableError(
            f"it holds shards ({listing(shards, 2)}), but their index is missing. "
            "Download the .index.json file too, or name one shard."
        )
    # Beside another model file, a .bin is its weight file.
    return [path for path in found if path.suffix.lower() != ".bin" or path.name.lower() in _HUB_NAMES] or found


def _only(candidates: list[Path]) -> Path:
    if len(candidates) > 1:
        raise UsageError(
            f"it holds several models: {listing([path.name for path in candidates], 8)}. Name one of them."
        )
    return candidates[0]


def _cached_snapshot(folder: Source) -> Source:
    snapshots, main = _visible(folder / "snapshots"), folder / "refs" / "main"
    if not snapshots:
        return folder / "snapshots"
    commit = main.head.decode().strip() if main.is_file() else None
    return snapshots[_only([path for path in snapshots if path.name == commit] or list(snapshots))]


def _config(folder: Source) -> dict[str, object]:
    """The folder's config, if it is sound: it is only shown, so a broken one is no reason to refuse the weights."""
    file = folder / "config.json"
    with suppress(UnreadableError, OSError, ValueError, RecursionError):
        if file.is_file() and file.size <= _limits.HEADER_BYTES.most:
            return {"config": json.loads(file.read(0, file.size))}
    return {}
