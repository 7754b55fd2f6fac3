"""A zip's directory, with each member as a Storage. `zipfile` is slower, and rejects torch's CRCs of 0."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from io import BufferedReader
from itertools import pairwise
from operator import attrgetter
from struct import Struct

from nnconvert import _limits
from nnconvert._errors import UnreadableError, blaming, damaged, truncated
from nnconvert._formats.parsing.deflate import DeflatedStorage
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage

LOCAL_MAGIC, _CENTRAL_MAGIC = b"PK\x03\x04", b"PK\x01\x02"
_END_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
_LOCAL = Struct("<4s22xHH")
_CENTRAL = Struct("<4s4xHH4xIIIHHH8xI")
_END = Struct("<12xII2x")
_END64 = Struct("<4s36xQQ")
_LOCATOR = Struct("<8xQ4x")
_EXTRA = Struct("<HH")
_LONGEST_COMMENT = 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
_STORED, _DEFLATED = 0, 8
_OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz", 98: "PPMd"}
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


@dataclass(slots=True)
class Member:
    storage: FileStorage | DeflatedStorage
    local_header: int  # positions in the file, for those who patch a copy of it
    central_record: int

    def head(self, length: int) -> bytes:
        """Its first bytes, without the pass over all of them that the CRC takes."""
        length = min(length, self.storage.nbytes)
        if isinstance(self.storage, DeflatedStorage):
            return self.storage.head(length)
        return self.storage.source.read(self.storage.start, length)


@dataclass(slots=True)
class _Entry:
    local_header: int
    central_record: int
    name: str
    method: int
    crc: int
    size: int
    stored_size: int


@lru_cache(maxsize=1)  # several readers ask about one file in turn
def read_zip(source: Source) -> dict[str, Member] | None:
    """The files in a zip by name, in the directory's order; None if `source` is no zip."""
    return read_zip_range(source, 0, source.size) if source.head.startswith((LOCAL_MAGIC, _END_MAGIC)) else None


def read_zip_range(source: Source, start: int, length: int) -> dict[str, Member]:
    """The same for a zip that lies inside a larger file."""
    offset, size = _find_directory(source, start, length)
    _limits.HEADER_BYTES.check(size)
    entries = list(_entries(source.read(start + offset, size), start, start + offset))
    members = {}
    with BufferedReader(source.open(), 1024) as file:
        for entry, end in _with_room(entries, start + offset):
            storage: FileStorage | DeflatedStorage
            if source.is_remote and entry.method == _STORED and entry.size == entry.stored_size:
                storage = _UnplacedStorage(source, entry, end)
            else:
                file.seek(entry.local_header)
                storage = _storage(source, entry, _data_start(file.read(_LOCAL.size), entry, end))
            members[entry.name] = Member(storage, entry.local_header, entry.central_record)
    if len(members) < len(entries):
        raise damaged("the zip holds two members of one name")
    return {entry.name: members[entry.name] for entry in entries}


def _data_start(header: bytes, entry: _Entry, end: int) -> int:
    """Only a member's own header tells how much padding follows it."""
    magic, name_length, extra_length = _LOCAL.unpack(header)
    start: int = entry.local_header + _LOCAL.size + name_length + extra_length
    if magic != LOCAL_MAGIC or start + entry.stored_size > end:
        raise _misplaced(entry)
    return start


class _UnplacedStorage(FileStorage):
    """A member whose header is read with its data, since reading all headers would take a request a tensor."""

    def __init__(self, source: Source, entry: _Entry, end: int) -> None:
        if entry.local_header + _LOCAL.size + entry.size > end:
            raise _misplaced(entry)
        self.source, self.nbytes, self.crc, self._is_checked = source, entry.size, entry.crc or None, False
        self._entry, self._end = entry, end

    @cached_property
    def start(self) -> int:  # type: ignore[override]
        with blaming(self.source.shown_as):
            return _data_start(self.source.read(self._entry.local_header, _LOCAL.size), self._entry, self._end)


def _find_directory(source: Source, start: int, length: int) -> tuple[int, int]:
    tail_length = min(length, _LOCATOR.size + _END.size + _LONGEST_COMMENT)
    tail = source.read(start + length - tail_length, tail_length, "a zip")
    at = tail.rfind(_END_MAGIC, 0, max(tail_length - _END.size + len(_END_MAGIC), 0))
    if at < 0:
        raise truncated("a zip, before the end of its directory")
    size, offset = _END.unpack_from(tail, at)
    directory_end = length - tail_length + at
    if at >= _LOCATOR.size and tail.startswith(_LOCATOR_MAGIC, at - _LOCATOR.size):
        (directory_end,) = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)
        if directory_end + _END64.size > length:
            raise _moved_directory()
        magic, size, offset = _END64.unpack(source.read(start + directory_end, _END64.size))
        if magic != _END64_MAGIC:
            raise _moved_directory()
    if offset + size != directory_end:
        raise _moved_directory()
    return offset, size


def _moved_directory() -> UnreadableError:
    return damaged(
        "its zip directory is out of place, so it is incomplete, or a text-mode transfer changed its line endings"
    )


def _entries(directory: bytes, zip_start: int, directory_start: int) -> Iterator[_Entry]:
    at = 0
    while at < len(directory):
        if not directory.startswith(_CENTRAL_MAGIC, at) or at + _CENTRAL.size > len(directory):
            raise damaged("its zip directory is garbled")
        _, flags, method, crc, stored_size, size, name_length, extra_length, comment_length, offset = (
            _CENTRAL.unpack_from(directory, at)
        )
        extra = at + _CENTRAL.size + name_length
        name = directory[at + _CENTRAL.size : extra].decode(
            "utf-8", "replace" if flags & _UTF8_NAME else "surrogateescape"
        )
        if flags & _ENCRYPTED:
            raise UnreadableError("this zip is encrypted. Unpack it with its password first.")
        if _IN_ZIP64 in (size, stored_size, offset):
            size, stored_size, offset = _widened((size, stored_size, offset), directory[extra : extra + extra_length])
        if not name.endswith("/"):
            yield _Entry(
                zip_start + offset, directory_start + at, name.replace("\\", "/"), method, crc, size, stored_size
            )
        at = extra + extra_length + comment_length


def _widened(numbers: tuple[int, ...], extra: bytes) -> list[int]:
    """Takes from the zip64 extra field those numbers that did not fit 32 bits."""
    while len(extra) >= _EXTRA.size:
        tag, length = _EXTRA.unpack_from(extra)
        field, extra = extra[_EXTRA.size : _EXTRA.size + length], extra[_EXTRA.size + length :]
        if tag == 1 and len(field) >= 8 * numbers.count(_IN_ZIP64):
            wide = (int.from_bytes(field[at : at + 8], "little") for at in range(0, length, 8))
            return [next(wide) if number == _IN_ZIP64 else number for number in numbers]
    return list(numbers)


def _with_room(entries: list[_Entry], directory_start: int) -> Iterator[tuple[_Entry, int]]:
    """Each entry, in the file's order, with the position that it must end by."""
    directory = _Entry(directory_start, 0, "", 0, 0, 0, 0)
    for entry, following in pairwise([*sorted(entries, key=attrgetter("local_header")), directory]):
        end = min(following.local_header, directory_start)
        if entry.local_header + _LOCAL.size > end:
            raise _misplaced(entry)
        yield entry, end


def _misplaced(entry: _Entry) -> UnreadableError:
    return damaged(f"the zip member {entry.name} is out of place or overlaps another")


def _storage(source: Source, entry: _Entry, start: int) -> FileStorage | DeflatedStorage:
    crc = entry.crc or None  # torch can be told to write 0, for "not computed"
    if entry.method == _DEFLATED:
        return DeflatedStorage(source, start, entry.stored_size, entry.size, crc)
    if entry.method != _STORED:
        method = _OTHER_METHODS.get(entry.method, f"method {entry.method}")
        raise UnreadableError(f"the zip member {entry.name} is compressed with {method}. Unzip the file first.")
    if entry.size != entry.stored_size:
        raise damaged(f"the zip member {entry.name} declares {entry.size:,} bytes and holds {entry.stored_size:,}")
    return FileStorage(source, start, entry.size, crc)
