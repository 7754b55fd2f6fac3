"""Finds the model in a folder: an unzipped or distributed checkpoint, a Hugging Face model, or one model file."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UsageError
from nnconvert._formats import pytorch
from nnconvert._formats.detect import read_contents
from nnconvert._formats.foreign import refuse_foreign_folder
from nnconvert._model.checkpoint import Contents
from nnconvert._wording import listing

MODEL_SUFFIXES = (
    *(".pth", ".pt", ".ckpt", ".bin", ".pkl", ".pt2", ".tar", ".safetensors", ".onnx", ".npz", ".gguf"),
    *(".t7", ".net", ".model", ".bigdl", ".index.json"),
)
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


def read_folder(folder: Path) -> Contents:
    if contents := pytorch.read_folder(folder):
        return contents
    entries = visible_entries(folder)
    files = [path for path in entries if not path.is_dir()]
    if candidates := likeliest_models(files):
        contents = read_contents(_only(candidates))
        contents.metadata = contents.metadata | _config(folder)
        if left := [path.name for path in model_files(files) if path not in contents.files + candidates]:
            contents.notes.append(f"read {candidates[0].name}; the folder also holds {listing(left, 3)}")
        return contents
    refuse_foreign_folder([path.name for path in entries])
    if (folder / "snapshots").is_dir():
        return read_contents(_cached_snapshot(folder))
    subfolders = [path for path in entries if path.is_dir() and not path.is_symlink()]
    if len(subfolders) == 1:
        return read_folder(subfolders[0])
    if not entries:
        raise UnreadableError("this folder is empty. Name a model file, or the folder that holds it.")
    names = listing([path.name for path in entries])
    raise UnreadableError(f"it holds no model file, only: {names}. Name the file with the weights, or download it.")


def visible_entries(folder: Path) -> list[Path]:
    """Without hidden files and the litter that macOS adds to archives."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror}.") from None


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


def _cached_snapshot(folder: Path) -> Path:
    snapshots, main = visible_entries(folder / "snapshots"), folder / "refs" / "main"
    commit = main.read_text("utf-8").strip() if main.is_file() else None
    return _only([path for path in snapshots if path.name == commit] or snapshots or [folder / "snapshots"])


def _config(folder: Path) -> dict[str, object]:
    """A config is only shown, so a broken one is no reason to refuse the weights."""
    path = folder / "config.json"
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= _limits.HEADER_BYTES.most:
            return {"config": json.loads(path.read_bytes())}
    return {}
