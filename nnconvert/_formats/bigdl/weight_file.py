"""The separate weight file: big-endian storages under their ids, then an MD5. The model does not name it."""

from collections.abc import Iterator, Set
from contextlib import suppress
from struct import Struct

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UsageError, blaming, damaged
from nnconvert._formats.bigdl import WEIGHT_FILE_MAGIC
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._model.source import Source
from nnconvert._model.storage import Bytes
from nnconvert._wording import listing

_HEADER, _STORAGE_HEADER, _TRAILER = Struct(">4xi"), Struct(">3i"), Struct(">4x16s")
# By type number: float, double, char, bool, int, short, long, byte.
_ELEMENT_BYTES = {0: 4, 1: 8, 2: 2, 3: 1, 5: 4, 6: 2, 7: 8, 9: 1}


class WeightFile:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.storages: dict[int, _CheckedStorage] = {}
        cursor = Cursor(source, what="the BigDL weights")
        (count,) = cursor.unpack(_HEADER)
        _limits.TENSORS.check(count)
        for _ in range(count):
            storage_id, kind, length = cursor.unpack(_STORAGE_HEADER)
            if kind not in _ELEMENT_BYTES:
                raise UnreadableError(f"it holds a storage of type {kind}, which is no type of number.")
            nbytes = length * _ELEMENT_BYTES[kind]
            self.storages[storage_id] = _CheckedStorage(self, cursor.skip(nbytes), nbytes)
        self._unchecked_bytes = cursor.position
        (self._md5,) = cursor.unpack(_TRAILER)

    def check(self) -> None:
        """One MD5 covers all storages, so the first read pays for a pass over the file."""
        if not self._unchecked_bytes:
            return
        import hashlib

        digest = hashlib.md5(usedforsecurity=False)
        for chunk in self.source.chunks(0, self._unchecked_bytes):
            digest.update(chunk)
        if digest.digest() != self._md5:
            with blaming(self.source.shown_as):
                raise damaged("its weights fail their MD5 checksum")
        self._unchecked_bytes = 0


class _CheckedStorage:
    def __init__(self, file: WeightFile, start: int, nbytes: int) -> None:
        self._file, self._start, self.nbytes = file, start, nbytes

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        self._file.check()
        yield from self._file.source.chunks(self._start + start, length)


def open_weight_file(source: Source, storage_ids: Set[int]) -> WeightFile:
    with blaming(source.shown_as):
        if not source.head.startswith(WEIGHT_FILE_MAGIC):
            raise UsageError("this is no BigDL weight file. Give --weights the second file that saveModule wrote.")
        file = WeightFile(source)
        if not storage_ids <= file.storages.keys():
            raise UsageError("these are another model's weights. Give --weights the file that was saved with this one.")
        return file


def find_weight_file(model: Source, storage_ids: Set[int]) -> WeightFile | str:
    """The file beside `model` that holds its storages, or else what to tell the user."""
    fitting, broken = [], []
    for source in _weight_files_in(model.parent):
        try:
            fitting.append(open_weight_file(source, storage_ids))
        except UnreadableError as error:
            broken.append(f" {error}")
        except UsageError:
            continue
    # Saves of one training run have the same storage ids.
    namesakes = [file for file in fitting if file.source.shown_as.stem == model.shown_as.stem]
    if len(namesakes or fitting) == 1:
        return (namesakes or fitting)[0]
    if fitting:
        names = listing([file.source.name for file in fitting])
        return f"several weight files beside it would fit: {names}. Name the right one with --weights."
    return (
        f"its separate weight file is missing. Put it beside the model, or name it with --weights.{''.join(broken[:1])}"
    )


def _weight_files_in(folder: Source) -> list[Source]:
    found = []
    with suppress(UnreadableError):
        for entry in folder.entries():
            with suppress(UnreadableError, OSError):
                if entry.is_file() and entry.head.startswith(WEIGHT_FILE_MAGIC):
                    found.append(entry)
    return found
