"""A zip's directory, with each member as a Storage. `zipfile` is slower, and rejects torch's CRCs of 0."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from io import BufferedReader
from struct import Struct
from typing import BinaryIO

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
_GARBLED = "its zip directory is garbled"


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


# local_header, central_record, name, method, crc, size, stored_size. A plain tuple, since there may be a million.
_Entry = tuple[int, int, str, int, int | None, int, int]


@lru_cache(maxsize=1)  # several readers ask about one file in turn
def read_zip(source: Source) -> dict[str, Member] | None:
    """The files in a zip by name, in the directory's order; None if `source` is no zip."""
    return read_zip_range(source, 0, source.size) if source.head.startswith((LOCAL_MAGIC, _END_MAGIC)) else None


def read_zip_range(source: Source, start: int, length: int) -> dict[str, Member]:
    """The same for a zip that lies inside a larger file."""
    offset, size = _find_directory(source, start, length)
    _limits.HEADER_BYTES.check(size)
    directory_start = start + offset
    entries = _entries(source.read(directory_start, size), start, directory_start)
    in_file_order = sorted(entries)
    with BufferedReader(source.open(), 4096) as file:
        members = _members(source, file, in_file_order, directory_start)
    if len(members) < len(entries):
        raise damaged("the zip holds two members of one name")
    return members if in_file_order == entries else {name: members[name] for _, _, name, *_ in entries}


def _members(source: Source, file: BinaryIO, entries: list[_Entry], directory_start: int) -> dict[str, Member]:
    """Each of the entries, which come in the file's order, must end before the next begins."""
    if entries and entries[-1][0] > directory_start:
        raise _misplaced(entries[-1][2])
    members = {}
    starts = [entry[0] for entry in entries]
    for entry, end in zip(entries, [*starts[1:], directory_start], strict=False):
        local_header, central_record, name, method, crc, size, stored_size = entry
        if local_header + _LOCAL.size + stored_size > end:
            raise _misplaced(name)
        storage: FileStorage | DeflatedStorage
        is_plain = method == _STORED and size == stored_size
        if is_plain and source.is_remote:
            storage = _UnplacedStorage(source, size, crc, name, local_header, end - size)
        else:
            file.seek(local_header)
            start = _data_start(file.read(_LOCAL.size), name, local_header, end - stored_size)
            storage = FileStorage(source, start, size, crc) if is_plain else _compressed(source, entry, start)
        members[name] = Member(storage, local_header, central_record)
    return members


def _data_start(header: bytes, name: str, local_header: int, latest: int) -> int:
    """Only a member's own header tells how much padding follows it."""
    magic, name_length, extra_length = _LOCAL.unpack(header)
    start: int = local_header + _LOCAL.size + name_length + extra_length
    if magic != LOCAL_MAGIC or start > latest:
        raise _misplaced(name)
    return start


class _UnplacedStorage(FileStorage):
    """A member whose header is read with its data, since reading all headers would take a request a tensor."""

    def __init__(self, source: Source, nbytes: int, crc: int | None, name: str, local_header: int, latest: int) -> None:
        self.source, self.nbytes, self.crc, self._is_checked = source, nbytes, crc, False
        self._name, self._local_header, self._latest = name, local_header, latest

    @cached_property
    def start(self) -> int:  # type: ignore[override]
        with blaming(self.source.shown_as):
            header = self.source.read(self._local_header, _LOCAL.size)
            return _data_start(header, self._name, self._local_header, self._latest)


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


def _entries(directory: bytes, zip_start: int, directory_start: int) -> list[_Entry]:
    entries: list[_Entry] = []
    at, end, unpack = 0, len(directory), _CENTRAL.unpack_from
    while at < end:
        name_start = at + _CENTRAL.size
        if name_start > end:
            raise damaged(_GARBLED)
        magic, flags, method, crc, stored_size, size, name_length, extra_length, comment_length, offset = unpack(
            directory, at
        )
        if magic != _CENTRAL_MAGIC:
            raise damaged(_GARBLED)
        if flags & _ENCRYPTED:
            raise UnreadableError("this zip is encrypted. Unpack it with its password first.")
        extra = name_start + name_length
        name = directory[name_start:extra].decode("utf-8", "replace" if flags & _UTF8_NAME else "surrogateescape")
        if extra_length and _IN_ZIP64 in (size, stored_size, offset):
            size, stored_size, offset = _widened((size, stored_size, offset), directory[extra : extra + extra_length])
        if not name.endswith("/"):
            crc = crc or None  # torch can be told to write 0, for "not computed"
            entries.append(
                (zip_start + offset, directory_start + at, name.replace("\\", "/"), method, crc, size, stored_size)
            )
        at = extra + extra_length + comment_length
    return entries


def _widened(numbers: tuple[int, ...], extra: bytes) -> list[int]:
    """Takes from the zip64 extra field those numbers that did not fit 32 bits."""
    while len(extra) >= _EXTRA.size:
        tag, length = _EXTRA.unpack_from(extra)
        field, extra = extra[_EXTRA.size : _EXTRA.size + length], extra[_EXTRA.size + length :]
        if tag == 1 and len(field) >= 8 * numbers.count(_IN_ZIP64):
            wide = (int.from_bytes(field[at : at + 8], "little") for at in range(0, length, 8))
            return [next(wide) if number == _IN_ZIP64 else number for number in numbers]
    return list(numbers)


def _misplaced(name: str) -> UnreadableError:
    return damaged(f"the zip member {name} is out of place or overlaps another")


def _compressed(source: Source, entry: _Entry, start: int) -> DeflatedStorage:
    _, _, name, method, crc, size, stored_size = entry
    if method == _STORED:
        raise damaged(f"the zip member {name} declares {size:,} bytes and holds {stored_size:,}")
    if method != _DEFLATED:
        method_name = _OTHER_METHODS.get(method, f"method {method}")
        raise UnreadableError(f"the zip member {name} is compressed with {method_name}. Unzip the file first.")
    return DeflatedStorage(source, start, stored_size, size, crc)
