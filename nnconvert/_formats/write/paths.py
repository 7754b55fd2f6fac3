"""What `export` reads and writes when it is not told, and which earlier files new weights replace."""

import re
import warnings
from pathlib import Path

from nnconvert._errors import OutputError, OutputWarning, UsageError
from nnconvert._formats.open import PathLike
from nnconvert._formats.write.output import Stage, names_a_folder
from nnconvert._wording import listing

FORMATS = ("onnx", "safetensors", "pth", "npz")
_FORMAT_BY_SUFFIX = {f".{name}": name for name in FORMATS} | {".pt": "pth", ".bin": "pth", ".ckpt": "pth"}
_OUTER_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".index.json", ".tar")
_WEIGHTS_ONLY_SUFFIXES = (".safetensors", ".npz", ".gguf")


def target_format(to: str | None, out: PathLike | None) -> str:
    implied = _FORMAT_BY_SUFFIX.get(Path(out or "").suffix.lower())
    to = to.lower() if to else implied
    if to is None or to not in FORMATS:
        raise UsageError("name the format to write: --onnx, --safetensors, --pth or --npz, or -o with that extension.")
    if implied not in (None, to) and Path(out or "").suffix.lower() == f".{implied}":
        raise UsageError(f"--{to} does not fit the name {out}. Change one of them.")
    return to


def output_path(source: Path, out: PathLike | None, to: str, is_sharded: bool) -> Path:
    """Beside `source` by default. In a folder, weights get the name that Hugging Face loaders look for."""
    if out is None:
        source = source.resolve() if source.name in ("", "..") else source
        return source.with_name(f"{_stem(source)}.{to}")
    path = Path(out)
    if not names_a_folder(out) and (not is_sharded or path.suffix.lower() in _FORMAT_BY_SUFFIX):
        return path
    if to == "safetensors":
        return path / "model.safetensors"
    return path / ("pytorch_model.bin" if is_sharded else f"{_stem(source)}.{to}")


def replace_earlier_weights(stage: Stage, name: str, *, is_sharded: bool) -> None:
    """Clears or refuses what a loader would take in place of the weights `name`, once `stage` has their own paths.

    transformers prefers the single file to an index of shards, and diffusers the index.
    """
    if name == "pytorch_model.bin" and (preferred := min(stage.folder.glob("model.safetensors*"), default=None)):
        warnings.warn(f"transformers loads {preferred} in place of the new {name}", OutputWarning, 1)
    single, index = Path(name), f"{name}.index.json"
    if is_sharded:
        stage.path(name)
    elif not (stage.folder / index).exists() or stage.is_input(index):
        return
    shard = rf"{re.escape(single.stem)}-\d{{5}}-of-\d{{5}}{re.escape(single.suffix)}"
    if others := stage.replace_series(re.compile(f"{shard}|{re.escape(index)}")):
        raise OutputError(
            f"{stage.folder} holds {listing(others, 3)}, which a loader could take for the new weights. nnconvert "
            "removes only files that it knows it wrote, so move or delete these, or name another output with -o."
        )


def default_source(folder: Path, to: str) -> Path:
    """The one model file in `folder` that is not in the target format; of several, model.*, then best.*."""
    from nnconvert._formats.folders import model_files, visible_entries

    files = model_files(path for path in visible_entries(folder) if path.is_file())
    files = [path for path in files if _FORMAT_BY_SUFFIX.get(path.suffix.lower()) != to]
    if not files:
        raise UsageError(f"this folder holds no model file to export. Name one: nnconvert export FILE --{to}")
    for start in ("model.", "best."):
        if named := [path for path in files if path.name.lower().startswith(start)]:
            files = named
            break
    if to == "onnx" and len({_stem(path) for path in files}) == 1:  # a model, and an earlier export of its weights
        files = [path for path in files if path.suffix.lower() not in _WEIGHTS_ONLY_SUFFIXES] or files
    if len(files) > 1:
        raise UsageError(
            f"this folder holds several models: {listing([path.name for path in files], 8)}.\n"
            f"Name one: nnconvert export {files[0].name} --{to}"
        )
    return files[0]


def _stem(source: Path) -> str:
    if source.is_dir():
        return source.name
    name = source.name
    for suffix in _OUTER_SUFFIXES:
        if name.lower().endswith(suffix):
            name = name[: -len(suffix)]
    ending = Path(name).suffix
    return name.removesuffix(ending) if ending[1:2].isalpha() else name  # `model.5000` keeps its step
