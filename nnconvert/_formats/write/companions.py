"""Fills an output folder with what a library needs beside the weights: the config, the tokenizer, the sub-folders."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from nnconvert._errors import UnreadableError
from nnconvert._formats.folder_facts import named_parts, read_json
from nnconvert._formats.folders import MODEL_SUFFIXES, TRAINING_FILE, visible
from nnconvert._formats.hub_names import is_index
from nnconvert._formats.write.output import Stage
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source
from nnconvert._wording import listing

_CONFIG = re.compile(r".*config\.json|model_index\.json|modules\.json")
_OTHER_WEIGHT_SUFFIXES = (".h5", ".msgpack", ".ot", ".tflite", ".mlmodel", ".onnx_data", ".data", ".pb", ".distcp")
_DECODER_FOLDER = "language_model"  # a speech processor's n-grams, whose .bin is no weight file
_LOG_FOLDERS = ("runs", "logs", "wandb", "__pycache__")
# Past these a file or a sub-folder is someone's data. The largest tokenizers take 35 MB.
_MOST_BYTES, _MOST_FILES = 100_000_000, 200


def copy_companions(stage: Stage, contents: Contents, notes: list[str], *, stale: Collection[str] = ()) -> list[Path]:
    """Stages the files that go with the model, and gives the paths that they will have.

    Call it once the stage has the model's own paths. A file that is already in the output folder is left as it is.
    The `stale` keys are taken out of each config.json, as they are no longer true of the new weights.
    """
    copied, differing = [], []
    for name, file in companions(contents, notes, skipped=stage.folder).items():
        if name in stage:
            continue
        edited = _edited_config(file, name, stage, stale) if file.name == "config.json" else None
        target = stage.folder / name
        if target.exists():
            if not _holds(Source(target), file, edited):
                differing.append(name)
            continue
        if edited is None:
            file.copy_to(stage.path(name))
        else:
            stage.path(name).write_bytes(edited)
        copied.append(name)
    if copied:
        notes.append(f"also copied {listing(copied)}")
    if differing:
        notes.append(f"{stage.folder} keeps its own {listing(differing)}, which differs from the model's")
    return [stage.folder / name for name in copied]


def companions(contents: Contents, notes: list[str], skipped: Path | None = None) -> dict[str, Source]:
    """The files that go with the model, by their names in its folder; none unless that has a config.

    Other weights are never among them, since a loader could take those for the new ones. `skipped` is not entered.
    """
    folder = contents.home
    entries = visible(folder)
    if not any(_CONFIG.fullmatch(entry.name) for entry in entries):
        return {}
    needed = {*named_parts(folder), _DECODER_FOLDER}
    names, left = [], []
    for entry in entries:
        if entry.name in _LOG_FOLDERS or (skipped and _leads_to(entry, skipped) and entry.name not in needed):
            continue
        found = _names_in(entry, is_part=entry.name in contents.parts, is_needed=entry.name in needed)
        names += found or []
        if found is None:
            left.append(entry.name + "/" * entry.is_folder())
    if left:
        notes.append(f"not copied, as they hold other weights or much data: {listing(left)}")
    own = {file.absolute() for file in contents.files}
    return {name: file for name, file in _inside(folder, names, notes) if file.path not in own}


def _names_in(entry: Source, *, is_part: bool, is_needed: bool) -> list[str] | None:
    """What to copy of a file or a sub-folder; None for one that is left, though a user might expect it."""
    if is_part:
        return [name for name, file in _files(entry) if not _is_weights(file.name)]
    if is_needed:
        return [name for name, _ in _files(entry)]
    if not entry.is_folder() and _is_weights(entry.name):
        return []
    names, size = [], 0
    for name, file in _files(entry):
        names.append(name)
        if _is_weights(file.name):
            return None
        size += file.size
        if size > _MOST_BYTES or len(names) > _MOST_FILES:
            return None
    return names


def _files(entry: Source, prefix: str = "") -> Iterator[tuple[str, Source]]:
    """The files at and below `entry`. Only the topmost link to a folder is followed, so that there is no loop."""
    if entry.is_file():
        yield prefix + entry.name, entry
    elif entry.is_folder() and not (prefix and entry.is_link()):
        for inner in visible(entry):
            yield from _files(inner, f"{prefix}{entry.name}/")


def _inside(folder: Source, names: list[str], notes: list[str]) -> Iterator[tuple[str, Source]]:
    """Without links that lead out: a downloaded folder could use one to get a private file into the output."""
    outside = []
    for name in names:
        try:
            yield name, folder.child(name)
        except UnreadableError:
            outside.append(name)
    if outside:
        notes.append(f"not copied, as they link out of the model's folder: {listing(outside)}")


def _is_weights(name: str) -> bool:
    name = name.lower()
    if name.endswith(".model"):  # SentencePiece's extension too
        return False
    is_state = name == "trainer_state.json" or TRAINING_FILE.fullmatch(name) is not None
    return is_state or is_index(name) or "-of-" in name or name.endswith((*MODEL_SUFFIXES, *_OTHER_WEIGHT_SUFFIXES))


def _leads_to(entry: Source, folder: Path) -> bool:
    return not entry.is_remote and folder.resolve().is_relative_to(entry.path.resolve())


def _edited_config(file: Source, name: str, stage: Stage, stale: Collection[str]) -> bytes | None:
    """The config without what would mislead a loader; None if it can be copied as it is."""
    config = read_json(file, [])
    if not isinstance(config, dict):
        return None
    if f"{name.removesuffix(file.name)}{config.get('transformers_weights')}" not in stage:
        stale = [*stale, "transformers_weights"]
    kept = {key: value for key, value in config.items() if key not in stale}
    return None if len(kept) == len(config) else f"{json.dumps(kept, indent=2)}\n".encode()


def _holds(target: Source, file: Source, edited: bytes | None) -> bool:
    """Whether `target` already has the bytes that would be written there."""
    if not target.is_file() or target.size != (file.size if edited is None else len(edited)):
        return False
    if edited is not None:
        return target.read(0, target.size) == edited
    return all(map(bytes.__eq__, target.chunks(0, file.size), file.chunks(0, file.size)))
