"""A model inside gzip, bzip2, xz, zip or tar, unpacked to a temporary file that lives as long as its tensors."""

import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path, PurePosixPath

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UsageError, damaged, truncated
from nnconvert._formats.folders import likeliest_models
from nnconvert._formats.foreign import refuse_foreign_folder
from nnconvert._formats.hub_names import is_index
from nnconvert._formats.parsing.zip_archive import read_zip
from nnconvert._formats.table import FORMATS, ReadFile
from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import Risk
from nnconvert._model.source import CHUNK_BYTES, Source
from nnconvert._model.storage import Bytes, FileStorage, Storage
from nnconvert._wording import listing

_COMPRESSIONS = {"gzip": rb"\x1f\x8b\x08", "bz2": rb"BZh[1-9]1AY", "lzma": rb"\xfd7zXZ\0"}
_ZEROS = bytes(CHUNK_BYTES)


class Unpacked(Source):
    """A temporary file of `chunks`, which were inside `wrapper`."""

    def __init__(self, chunks: Iterable[Bytes], wrapper: Source) -> None:
        import tempfile

        self.depth: int = wrapper.depth + 1 if isinstance(wrapper, Unpacked) else 1
        self.packed_size: int = wrapper.packed_size if isinstance(wrapper, Unpacked) else wrapper.size
        _limits.WRAPPERS.check(self.depth)
        try:
            descriptor, name = tempfile.mkstemp(prefix="nnconvert-")
            weakref.finalize(self, os.unlink, name)
            with os.fdopen(descriptor, "wb") as file:
                for chunk in chunks:
                    if isinstance(chunk, bytes) and chunk == _ZEROS:  # a hole takes no room on the disk
                        file.seek(CHUNK_BYTES, os.SEEK_CUR)
                    else:
                        file.write(chunk)
                    if file.tell() // self.packed_size > _limits.INFLATION.most:
                        _limits.UNPACKED_BYTES.check(file.tell())
                file.truncate()
        except OSError as error:
            raise UnreadableError(f"cannot unpack it: {error.strerror}. Set TMPDIR to a folder with room.") from None
        super().__init__(Path(name), wrapper.shown_as)
        self.parent = wrapper.parent


def matches(source: Source) -> bool:
    return bool(_compression(source)) or read_zip(source) is not None or source.head[257:262] == b"ustar"


def read(source: Source, read_file: ReadFile) -> Contents:
    model_bytes, others = _split(source)
    unpacked = Unpacked(model_bytes, source)
    contents = read_file(unpacked, FORMATS)
    contents.read_risks = partial(_risks, contents.read_risks, others)
    contents.files[0], contents.unpacked = source.shown_as, contents.unpacked or unpacked
    return contents


def _compression(source: Source) -> str | None:
    return next((library for library, magic in _COMPRESSIONS.items() if re.match(magic, source.head)), None)


def _risks(of_model: Callable[[], Iterable[Risk]], others: dict[str, Storage]) -> list[Risk]:
    from nnconvert._formats.parsing.pickle_scan import scan_members

    return [*of_model(), *scan_members(others)]


def _split(source: Source) -> tuple[Iterable[Bytes], dict[str, Storage]]:
    """The model's bytes, and the archive's other files."""
    if library := _compression(source):
        return _decompressed(source, library), {}
    members = read_zip(source)
    storages: dict[str, Storage] = {name: member.storage for name, member in (members or {}).items()}
    if members is None:
        storages = _tar_members(source)
    model = storages.pop(_model_name(list(storages)))
    return model.chunks(0, model.nbytes), storages


def _decompressed(source: Source, library: str) -> Iterator[bytes]:
    import lzma
    import zlib

    try:
        with source.open() as packed, import_module(library).open(packed) as file:
            yield (chunk := file.read(CHUNK_BYTES))
            is_model = chunk != _ZEROS  # no format starts so, and the rest may take long to inflate
            while is_model and (chunk := file.read(CHUNK_BYTES)):
                yield chunk
    except EOFError:
        raise truncated("its compressed data") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise damaged(f"its compressed data is corrupt ({error})") from None


def _tar_members(source: Source) -> dict[str, Storage]:
    import tarfile

    storages: dict[str, Storage] = {}
    try:
        with source.open() as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for count, member in enumerate(archive, 1):
                _limits.TAR_MEMBERS.check(count)
                if member.isfile() and not member.issparse():
                    storages[member.name] = FileStorage(source, member.offset_data, member.size)
    except tarfile.TarError:
        raise truncated("a tar archive") from None
    return storages


def _model_name(names: list[str]) -> str:
    paths = {Path(name): name for name in names if not PurePosixPath(name).name.startswith(".")}  # macOS litter
    models = likeliest_models(paths)
    if any(is_index(path.name) for path in models):
        raise UsageError("this archive holds a model in shards. Unpack it, and name the folder.")
    if len(models) > 1:
        raise UsageError(f"this archive holds several models: {listing(models)}. Unpack it, and name one.")
    if not models:
        refuse_foreign_folder([path.name for path in paths])
    if not models and any(path.parts[-2:] == ("data", "0") for path in paths):
        raise damaged("it is a PyTorch archive whose data.pkl is missing")
    if not models and len(paths) != 1:
        held = f", only: {listing(list(paths))}" if paths else " (it is empty)"
        raise UnreadableError(f"this archive holds no model file{held}. Get the file with the weights.")
    return paths[(models or list(paths))[0]]
