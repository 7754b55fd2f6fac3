"""Tells the kinds of archive apart, whether they come as a zip, as a folder or as one file of that folder."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from nnconvert._errors import UnreadableError, UnsupportedError, UsageError
from nnconvert._formats.parsing.zip_archive import read_zip
from nnconvert._formats.pytorch.archive import MAIN_RECORDS, Archive, is_pickle_record
from nnconvert._formats.pytorch.legacy import file_stream, note_unread
from nnconvert._model.checkpoint import Contents
from nnconvert._model.record import Record
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, Storage

_DISTRIBUTED_INDEX = ".metadata"
_RECORD_PATTERNS = (
    *("*version", "byteorder", "constants.pkl", "attributes.pkl", "serialized_*"),
    *(f"{name}/**/*" for name in (".data", "data", "code", "constants", "tensors", "models")),
)


def is_zipped_archive(source: Source) -> bool:
    if source.name.endswith(".distcp"):  # many zips in a row, and nothing to tell them by
        raise UsageError("this is one shard of a distributed checkpoint. Name its folder instead.")
    members = read_zip(source) or {}
    if any(name.endswith("/.data/extern_modules") for name in members):
        raise UnsupportedError("this is a torch.package archive. Load it with PackageImporter, and save a state dict.")
    return _reader_for(Archive(source, _zip_records(source))) is not None


def read_zipped(source: Source) -> Contents:
    archive = Archive(source, _zip_records(source))
    archive.expect_pickles(read_zip(source) or {})
    return (_reader_for(archive) or _read_saved)(archive)


@lru_cache(maxsize=1)  # to match a file, and then to read it
def _zip_records(source: Source) -> Mapping[str, Storage]:
    return Archive.of_zip(source, read_zip(source) or {}).records


def read_directory(folder: Source) -> Contents | None:
    """What an unzipped archive or a distributed checkpoint holds; None for any other folder."""
    if (folder / _DISTRIBUTED_INDEX).is_file():
        return read_pickle(folder.child(_DISTRIBUTED_INDEX))
    if by_rank := folder.find(f"__*{_DISTRIBUTED_INDEX}"):  # saved with use_collectives=False
        if len(by_rank) > 1:
            raise UnsupportedError(
                f"each of {len(by_rank)} ranks saved a checkpoint of its own here, and nnconvert does not join those. "
                f"Name one rank's index, such as {min(by_rank)}, or save with use_collectives=True."
            )
        return read_pickle(folder.child(by_rank[0]))
    if folder.find("*.distcp"):
        raise UnreadableError(
            f"this distributed checkpoint's hidden file {_DISTRIBUTED_INDEX} is missing. Copy the folder with it."
        )
    return _read_unzipped(folder)


def _read_unzipped(folder: Source) -> Contents | None:
    """Looks only where records lie: a data.pkl and a data folder may as well be someone's data set."""
    main = next((name for name in MAIN_RECORDS if (folder / name).is_file()), None)
    if main is None or not any((folder / name).is_file() for name in ("version", ".data/version", "data/0")):
        return None
    names = sorted(name for pattern in _RECORD_PATTERNS for name in folder.find(pattern))
    sources = {name: folder.child(name) for name in (main, *names)}
    archive = Archive(sources[main], {name: FileStorage(source, 0, source.size) for name, source in sources.items()})
    archive.objects.unread |= {storage: name for name, storage in archive.records.items() if is_pickle_record(name)}
    if (read := _reader_for(archive)) is None:
        return None
    contents = read(archive)
    contents.files = [source.path for source in sources.values()]
    return contents


def read_pickle(source: Source, start: int = 0) -> Contents:
    if source.path.name == "data.pkl" and (unzipped := _read_unzipped(source.parent)):
        return unzipped
    archive = Archive(source, {})  # a data.pkl on its own can still be listed
    with file_stream(archive.objects, source) as stream:
        stream.skip(start)
        root = stream.load(partial(archive.resolve, "data/"))
    contents = archive.objects.contents("pickle", root, "Python's pickle")
    if isinstance(root, Record) and root.class_name.startswith("torch.distributed.") and "storage_data" in root.fields:
        from nnconvert._formats.pytorch.distributed import read_distributed

        contents = read_distributed(archive.objects, root.fields)
    note_unread(contents, archive.objects, stream)
    return contents


def _reader_for(archive: Archive) -> Callable[[Archive], Contents] | None:
    records = archive.records
    if "archive_format" in records or "serialized_exported_program.json" in records:
        from nnconvert._formats.pytorch.exported import read_exported

        return read_exported
    if "model.json" in records and "version" in records:
        from nnconvert._formats.pytorch.script import read_script_json

        return read_script_json
    if "constants.pkl" in records:
        from nnconvert._formats.pytorch.script import read_script

        return read_script
    if "data.pkl" in records and any(name.startswith(("data/", "version", ".data/")) for name in records):
        return _read_saved
    return None


def _read_saved(archive: Archive) -> Contents:
    return archive.objects.contents("pytorch-zip", archive.unpickle(), archive.writer)
