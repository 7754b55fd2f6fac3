"""Finds the model in a folder: an unzipped or distributed checkpoint, a Hugging Face model or pipeline, or one file."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from nnconvert._errors import SeveralModelsError, UnreadableError, blaming
from nnconvert._formats.folder_facts import add_trainer_state, named_parts, read_configs
from nnconvert._formats.foreign import refuse_foreign_folder
from nnconvert._formats.hub_names import hub_name, is_index
from nnconvert._formats.table import FORMATS
from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import joint_risks
from nnconvert._model.selection import select
from nnconvert._model.source import Source
from nnconvert._wording import listing

ReadEntry = Callable[[Source], Contents]
MODEL_SUFFIXES = tuple(suffix for row in FORMATS for suffix in row.suffixes)
_OFTEN_DATA = (".h5", ".hdf5")  # beside another model file, these are a data set or a second copy of it
# What trainers and tokenizers save beside a model, under the same extensions.
TRAINING_FILE = re.compile(
    r"training_args\.bin|(.*\.)?(optimizer|scheduler|scaler|rng_state|random_states|pytorch_variables)(_\d+)?\.(?!json)\w+"
)
_TOKENIZER_FILE = re.compile(r".*(tokenizer|spiece|sentencepiece|spm).*\.model")


def read_folder(folder: Source, read_entry: ReadEntry) -> Contents:
    """The model in `folder`. `read_entry` reads the file or the sub-folder that is picked."""
    from nnconvert._formats.pytorch.containers import read_directory

    return (
        read_directory(folder)
        or _with_facts(folder, read_entry, _read_parts(folder, read_entry))
        or _read_below(folder, read_entry)
    )


def _with_facts(folder: Source, read_entry: ReadEntry, parts: Contents | None = None) -> Contents | None:
    """The `parts`, or else the folder's own weights, with what its other files tell; None if it has no weights."""
    notes: list[str] = []
    configs = read_configs(folder, notes)
    contents = parts or _read_weights(folder, configs.get("config"), read_entry)
    if contents:
        contents.folder, contents.metadata = folder, contents.metadata | configs
        contents.notes += notes
        add_trainer_state(contents, folder, read_entry)
    return contents


def _read_weights(folder: Source, config: object, read_entry: ReadEntry) -> Contents | None:
    files = _files(folder)
    hdf5 = [path for path in files if path.suffix.lower() in _OFTEN_DATA]
    if isinstance(config, dict) and isinstance(name := config.get("transformers_weights"), str):
        chosen = folder.child(name)
        if not chosen.is_file():
            raise UnreadableError(f"its config.json names the weights {name!r}, which are missing. Put them there.")
    elif candidates := likeliest_models(files):
        chosen = files[_only(list(dict.fromkeys(candidates + hdf5)) if candidates[1:] else candidates)]
    else:
        return None
    contents = read_entry(chosen)
    if left := [
        path.name for path in dict.fromkeys(model_files(files) + hdf5) if path not in (*contents.files, chosen.shown_as)
    ]:
        contents.notes.append(f"read {chosen.name}; the folder also holds {listing(left, 3)}")
    return contents


def _read_parts(folder: Source, read_entry: ReadEntry) -> Contents | None:
    """A pipeline as one model, in which each tensor's name starts with its part's sub-folder."""
    own = [path.name for path in model_files(_files(folder))]
    if own and not (folder / "model_index.json").is_file():
        return None
    parts = {}
    for name in named_parts(folder):
        subfolder = folder.child(name)
        with blaming(subfolder.shown_as):
            if part := _with_facts(subfolder, read_entry):
                parts[name] = part
    if not parts:
        return None
    contents = Contents("pipeline", {}, [], parts=parts, keeps_order=all(part.keeps_order for part in parts.values()))
    contents.read_risks = partial(joint_risks, {name: part.read_risks for name, part in parts.items()})
    for name, part in parts.items():
        tensors = select(part.files[0], part, None, all_tensors=False).tensors
        contents.root |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        contents.files += part.files
        contents.references += [reference for reference in part.references if reference not in contents.references]
        contents.notes += [f"{name}: {note}" for note in part.notes]
    if own:
        contents.notes.append(f"read the pipeline's parts; the folder also holds {listing(own, 3)}")
    return contents


def _read_below(folder: Source, read_entry: ReadEntry) -> Contents:
    """The model of a folder that holds no weights itself."""
    entries = visible(folder)
    refuse_foreign_folder([entry.name for entry in entries])
    if (folder / "snapshots").is_folder():
        return read_entry(_cached_snapshot(folder))
    subfolders = [entry for entry in entries if entry.is_folder() and not entry.is_link()]
    steps = {entry.shown_as: entry for entry in subfolders if re.fullmatch(r"checkpoint-\d+", entry.name)}
    if steps:  # a Trainer's output
        latest_first = sorted(steps, key=lambda path: -int(path.name.removeprefix("checkpoint-")))
        return read_folder(steps[_only(latest_first)], read_entry)
    if len(subfolders) == 1:
        try:
            return read_folder(subfolders[0], read_entry)
        except SeveralModelsError as error:
            raise _several(error.models, folder.shown_as) from None
    if not entries:
        raise UnreadableError("this folder is empty. Name a model file, or the folder that holds it.")
    names = listing([entry.name for entry in entries])
    raise UnreadableError(f"it holds no model file, only: {names}. Name the file with the weights, or download it.")


def visible(folder: Source) -> list[Source]:
    """The folder's entries, without hidden files and the litter that macOS adds to archives."""
    return [entry for entry in folder.entries() if not entry.name.startswith((".", "__MACOSX"))]


def _files(folder: Source) -> dict[Path, Source]:
    return {entry.shown_as: entry for entry in visible(folder) if not entry.is_folder()}


def model_files(files: Iterable[Path]) -> list[Path]:
    """The files named as models are, a set of shards counting as its index. Their content is not looked at."""
    names = {path: path.name.lower().removesuffix(".gz") for path in files}
    all_names = set(names.values())
    found = [path for path, name in names.items() if _is_model_name(name) and not _is_later_part(name, all_names)]
    found = [path for path in found if path.suffix.lower() not in _OFTEN_DATA] or found
    if any(is_index(names[path]) for path in found):
        return [path for path in found if "-of-" not in names[path]]
    return found


def _is_model_name(name: str) -> bool:
    is_side_file = TRAINING_FILE.fullmatch(name) or _TOKENIZER_FILE.fullmatch(name)
    return (name.endswith(MODEL_SUFFIXES) or is_index(name)) and not is_side_file


def _is_later_part(name: str, names: set[str]) -> bool:
    """The first file of a split GGUF model stands for all."""
    first = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-00001", name)
    return first != name and first in names


def likeliest_models(files: Iterable[Path]) -> list[Path]:
    """Of the files in a folder or an archive, the model; or the several that might be."""
    found = model_files(files)
    known = {path: name for path in found if (name := hub_name(path.name.lower()))}
    usual = [path for path, name in known.items() if not name.variant]
    if not usual and len(known) == len(found) and len({name.variant for name in known.values()}) == 1:
        usual = found
    if usual and len({path.parent for path in found}) == 1:
        return [min(usual, key=lambda path: (known[path].rank, is_index(path.name)))]
    if shards := [path.name for path in found if "-of-0" in path.name and path.suffix.lower() != ".gguf"]:
        raise UnreadableError(
            f"it holds shards ({listing(shards, 2)}), but their index is missing. "
            "Download the .index.json file too, or name one shard."
        )
    # Beside another model file, a .bin is its weight file.
    return [path for path in found if path.suffix.lower() != ".bin" or path in usual] or found


def _only(candidates: list[Path]) -> Path:
    if len(candidates) > 1:
        raise _several(candidates, None)
    return candidates[0]


def _several(models: list[Path], above: Path | None) -> SeveralModelsError:
    """They are named by their way from the folder `above`, if that is not their own."""
    names = ["/".join(path.parts[len(above.parts) if above else -1 :]) for path in models]
    error = SeveralModelsError(f"it holds several models: {listing(names, 8)}. Name one of them.")
    error.models = models
    return error


def _cached_snapshot(folder: Source) -> Source:
    snapshots, main = {entry.shown_as: entry for entry in visible(folder / "snapshots")}, folder / "refs" / "main"
    if not snapshots:
        return folder / "snapshots"
    commit = main.head.decode().strip() if main.is_file() else None
    return snapshots[_only([path for path in snapshots if path.name == commit] or list(snapshots))]
