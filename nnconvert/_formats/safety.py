"""The risks of all that a user named: a model, a file that cannot be read, or a folder with all else that is in it."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import NnconvertError
from nnconvert._formats.detect import read_contents
from nnconvert._formats.table import FORMATS
from nnconvert._model.address import source_of
from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import Risk, within
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage

# torch.load and pickle.load go by content, but people choose the loader by the name.
_LOADED_AS_PICKLES = (".pth", ".pt", ".ckpt", ".bin", ".pkl", ".pickle")
_MAY_HOLD_CODE = tuple(suffix for row in FORMATS if not row.is_only_data for suffix in row.suffixes)
_CONFIG_ENDINGS = ("config.json", "model_index.json", "modules.json")
_HIDDEN_FOLDERS = (".git", ".cache", "__MACOSX")
_HUB_LIBRARIES = ("diffusers", "transformers", "sentence_transformers")


def model_risks(contents: Contents) -> Iterator[Risk]:
    """What its reader states, and for a file that is only named like a pickle, what an unpickler would make of it."""
    yield from contents.read_risks()
    for file in map(source_of, contents.files):
        if file.name.lower().endswith(_LOADED_AS_PICKLES) and not file.is_remote and file.is_file():
            yield from _misnamed_risks(file)


def _misnamed_risks(file: Source) -> Iterator[Risk]:
    from nnconvert._formats import pytorch

    if file.size and not file.head.startswith(b"PK") and not pytorch.matches(file):
        from nnconvert._formats.parsing.pickle_scan import named_at_start

        yield from named_at_start(file)


def named_risks(named: Source, contents: Contents) -> Iterator[Risk]:
    """The risks of the model that was read from `named` and, if that is a folder, of its other files."""
    yield from model_risks(contents)
    if not named.is_folder():
        return
    judged = list(contents.files)
    for prefix, model in [("", contents), *((f"{name}/", part) for name, part in contents.parts.items())]:
        if model.folder and "config" in model.metadata:  # reading it again may take a request
            judged.append((model.folder / "config.json").shown_as)
            yield from within(f"{prefix}config.json", _config_risks("config.json", model.metadata["config"]))
    yield from folder_risks(named, judged)


def unreadable_risks(source: Source, error: NnconvertError) -> Iterator[Risk]:
    """A loader runs a pickle as it reads it, so what comes before the damage counts."""
    from nnconvert._formats.parsing.pickle_scan import scan, unread

    with suppress(NnconvertError):
        if not source.is_remote and source.is_file():
            yield from (risk for risk in scan(FileStorage(source, 0, source.size)) if risk.verdict == "dangerous")
    yield unread(error)


def folder_risks(folder: Source, judged: Collection[Path]) -> Iterator[Risk]:
    """The risks of the files in and below `folder`, apart from those that were `judged` already."""
    known = {path.absolute() for path in judged}
    files = _files(folder, "", 0)
    for name, file in islice(files, _limits.FOLDER_FILES.most):
        if file.shown_as.absolute() not in known:
            yield from within(name, _file_risks(file))
    if next(files, None):
        yield Risk("unknown", f"holds more than {_limits.FOLDER_FILES.most:,} files, and the rest were not read")


def _files(folder: Source, prefix: str, depth: int) -> Iterator[tuple[str, Source]]:
    """A folder that is not entered is given as a file."""
    try:
        entries = folder.entries()
    except NnconvertError:
        yield prefix.rstrip("/"), folder
        return
    is_hub_cache = any(entry.name == "snapshots" for entry in entries)  # whose links lead to each of its blobs
    for entry in entries:
        if entry.name in _HIDDEN_FOLDERS or entry.name.startswith("._") or (is_hub_cache and entry.name == "blobs"):
            continue
        if entry.is_folder() and not entry.is_link() and depth < _limits.TREE_DEPTH.most:
            yield from _files(entry, f"{prefix}{entry.name}/", depth + 1)
        else:
            yield prefix + entry.name, entry


def _file_risks(file: Source) -> list[Risk]:
    from nnconvert._formats.folder_facts import read_json

    if file.is_folder():
        return [Risk("unknown", "is a link to a folder, or a folder that cannot be listed, and was not read")]
    try:
        if file.name.endswith(_CONFIG_ENDINGS):
            return list(_config_risks(file.name, read_json(file, [])))
        return _other_file_risks(file) if file.is_file() else []
    except NnconvertError as error:
        return list(unreadable_risks(file, error))


def _other_file_risks(file: Source) -> list[Risk]:
    from nnconvert._formats.folders import model_files
    from nnconvert._formats.parsing.pickle_scan import has_pickle_name, is_too_far, scan, starts_like_pickle

    is_model = file.name.lower().endswith(_MAY_HOLD_CODE) and model_files([file.shown_as])
    if not has_pickle_name(file.name) and (file.is_remote or not (is_model or starts_like_pickle(file.head))):
        return []
    if is_too_far(file):
        return [Risk("unknown", "may be a pickle, and was not read, as it would have to be fetched whole")]
    try:
        return list(model_risks(read_contents(file.shown_as)))
    except NnconvertError:
        if file.head.startswith(b"PK"):  # a zip that holds no model may hold no pickle either
            return scan(FileStorage(file, 0, file.size))
        raise


def _config_risks(file_name: str, config: object) -> Iterator[Risk]:
    """The code outside their own libraries that transformers, diffusers or sentence-transformers would import."""
    if isinstance(config, list):  # modules.json
        names = [module.get("type") for module in config if isinstance(module, dict)]
    elif isinstance(config, dict):
        for key in ("auto_map", "custom_pipelines"):
            if config.get(key):
                yield Risk("unknown", f"its {key} names code that trust_remote_code would run")
        loaders = config.values() if file_name == "model_index.json" else ()
        names = [loader[0] for loader in loaders if isinstance(loader, list) and len(loader) == 2]
    else:
        return
    for name in names:
        if isinstance(name, str) and name.partition(".")[0] not in _HUB_LIBRARIES:
            yield Risk("unknown", f"names the module {name[:100]}, which its loader would import")
