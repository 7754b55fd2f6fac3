"""What `export` reads and writes when it is not told, and which earlier files new weights replace."""

import re
import warnings
from pathlib import Path, PurePosixPath
from typing import get_args

from nnconvert._errors import OutputError, OutputWarning, UsageError
from nnconvert._formats.hub_names import ADAPTER, DIFFUSERS, TRANSFORMERS, HubName, hub_name, index_name, without_index
from nnconvert._formats.open import PathLike
from nnconvert._formats.write.output import Stage, names_a_folder
from nnconvert._model.address import source_of
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.choices import OutputFormat
from nnconvert._model.source import Source
from nnconvert._wording import listing, quoted

FORMATS: tuple[OutputFormat, ...] = get_args(OutputFormat)
_FORMAT_BY_SUFFIX = {f".{name}": name for name in FORMATS} | {".pt": "pth", ".bin": "pth", ".ckpt": "pth"}
_OUTER_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".index.json", ".tar")
_WEIGHTS_ONLY_SUFFIXES = (".safetensors", ".npz", ".gguf")
_NOT_WRITTEN = (".tflite", ".gguf", ".pb", ".h5", ".keras", ".engine", ".mlmodel", ".mlpackage", ".caffemodel")


def target_format(to: str | None, out: PathLike | None) -> OutputFormat:
    implied = _FORMAT_BY_SUFFIX.get(Path(out or "").suffix.lower())
    to = next((name for name in FORMATS if name == (to.lower() if to else implied)), None)
    if to is None and (suffix := Path(out or "").suffix.lower()) in _NOT_WRITTEN:
        raise UsageError(f"nnconvert writes no {suffix}. It writes --onnx, --safetensors, --pth and --npz.")
    if to is None:
        raise UsageError("name the format to write: --onnx, --safetensors, --pth or --npz, or -o with that extension.")
    if implied not in (None, to) and Path(out or "").suffix.lower() == f".{implied}":
        raise UsageError(f"--{to} does not fit the name {out}. Change one of them.")
    return to


def output_path(checkpoint: Checkpoint, out: PathLike | None, to: str, is_sharded: bool) -> Path:
    """By default beside the model, or here for a remote one. In a folder, weights get their library's name."""
    source = source_of(checkpoint.path)
    if out is None and source.is_remote:
        return Path(name_after_source(checkpoint, to))
    if out is None:
        path = checkpoint.path.resolve() if source.name in ("", "..") else checkpoint.path
        return path.with_name(f"{_stem(Source(path))}.{to}")
    if not _is_folder(out, is_sharded):
        return Path(out)
    contents = checkpoint.contents
    is_for_library = contents.folder and (hub_name(contents.files[0].name) or "config" in contents.metadata)
    if to == "safetensors" or (to == "pth" and (is_sharded or is_for_library)):
        return Path(out, library_name(contents, to))
    return Path(out, name_after_source(checkpoint, to))


def name_after_source(checkpoint: Checkpoint, to: str) -> str:
    return f"{_stem(source_of(checkpoint.path))}.{to}"


def fills_folder(checkpoint: Checkpoint, out: PathLike | None, is_sharded: bool = False) -> bool:
    """Whether a folder is made from a folder, so that it is to get all that goes with the model."""
    return checkpoint.contents.folder is not None and out is not None and _is_folder(out, is_sharded)


def _is_folder(out: PathLike, is_sharded: bool) -> bool:
    return names_a_folder(out) or (is_sharded and Path(out).suffix.lower() not in _FORMAT_BY_SUFFIX)


def library_name(contents: Contents, to: str) -> str:
    """The name under which the model's library looks for its weights as 'safetensors' or 'pth'."""
    extension = "safetensors" if to == "safetensors" else "bin"
    if known := hub_name(contents.files[0].name):
        return known._replace(extension=extension).file
    match contents.metadata:
        case {"config": {"_diffusers_version": _}}:
            return HubName(DIFFUSERS, extension).file
        case {"adapter_config": _} if "config" not in contents.metadata:
            return HubName(ADAPTER, extension).file
    return HubName(TRANSFORMERS, extension).file


def replace_earlier_weights(stage: Stage, name: str, *, is_sharded: bool) -> None:
    """Clears or refuses what a loader would take in place of the weights `name`, once `stage` has their own paths.

    transformers prefers the single file to an index of shards, and diffusers the index.
    """
    single, index = PurePosixPath(name), index_name(name)
    if (known := hub_name(single.name)) and known.extension == "bin":
        safe = known._replace(extension="safetensors")
        rivals = [stage.folder / single.with_name(rival) for rival in (safe.file, safe.index_file)]
        if preferred := next(filter(Path.exists, rivals), None):
            warnings.warn(f"transformers loads {preferred} in place of the new {name}", OutputWarning, 1)
    if is_sharded:
        stage.path(name)
    elif not (stage.folder / index).exists() or stage.is_input(index):
        return
    shard = rf"{re.escape(name.removesuffix(single.suffix))}-\d{{5}}-of-\d{{5}}{re.escape(single.suffix)}"
    if others := stage.replace_series(re.compile(f"{shard}|{re.escape(index)}"), str(single.parent)):
        raise OutputError(
            f"{stage.folder} holds {listing(others, 3)}, which a loader could take for the new weights. nnconvert "
            "removes only files that it knows it wrote, so move or delete these, or name another output with -o."
        )


def default_source(folder: Path, to: str) -> Path:
    """The one model file in `folder` that is not in the target format; of several, model.*, then best.*."""
    from nnconvert._formats.folders import model_files, visible

    files = model_files(entry.shown_as for entry in visible(Source(folder)) if entry.is_file())
    files = [path for path in files if _FORMAT_BY_SUFFIX.get(path.suffix.lower()) != to]
    if not files:
        raise UsageError(f"this folder holds no model file to export. Name one: nnconvert export FILE --{to}")
    for start in ("model.", "best."):
        if named := [path for path in files if path.name.lower().startswith(start)]:
            files = named
            break
    stems = {_stem(Source(path)) for path in files}
    if to == "onnx" and len(stems) == 1:  # a model, and an earlier export of its weights
        files = [path for path in files if path.suffix.lower() not in _WEIGHTS_ONLY_SUFFIXES] or files
    if len(files) > 1:
        raise UsageError(
            f"this folder holds several models: {listing([path.name for path in files], 8)}.\n"
            f"Name one: nnconvert export {quoted(files[0].name)} --{to}"
        )
    return files[0]


def _stem(source: Source) -> str:
    if source.is_folder():
        return source.name
    name = without_index(source.name)
    for suffix in _OUTER_SUFFIXES:
        if name.lower().endswith(suffix):
            name = name[: -len(suffix)]
    ending = Path(name).suffix
    return name.removesuffix(ending) if ending[1:2].isalpha() else name  # `model.5000` keeps its step
