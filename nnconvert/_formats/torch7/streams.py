"""The two spellings of Torch7's items: little-endian binary, and lines of text."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from struct import Struct

from nnconvert._errors import blaming, damaged, truncated
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._model.dtype import INT64, STRUCT_CODES, DType
from nnconvert._model.source import Source
from nnconvert._model.storage import Bytes, ComputedStorage, FileStorage, Storage

_INT, _DOUBLE = Struct("<i"), Struct("<d")
_LONGEST_NUMBER = 40
_LONGEST_PIECE = 1 << 16


class BinaryStream:
    def __init__(self, source: Source, long_bytes: int) -> None:
        self.cursor, self.long_bytes = Cursor(source), long_bytes

    def integer(self) -> int:
        value: int = _INT.unpack(self.cursor.take(4))[0]
        return value

    def number(self) -> float:
        value: float = _DOUBLE.unpack(self.cursor.take(8))[0]
        return value

    def longs(self, count: int) -> tuple[int, ...]:
        code = "q" if self.long_bytes == 8 else "i"
        return struct.unpack(f"<{count}{code}", self.cursor.take(count * self.long_bytes))

    def raw(self, length: int) -> bytes:
        return self.cursor.take(length)

    def storage(self, dtype: DType, count: int) -> Storage:
        itemsize = self.long_bytes if dtype == INT64 else dtype.itemsize
        stored = _skip_storage(self.cursor, count * itemsize)
        return stored if itemsize == dtype.itemsize else ComputedStorage(count * 8, lambda: _widened(stored))


class TextStream:
    """Strings and byte storages stay raw and may hold line ends, so the file cannot be split into lines up front."""

    long_bytes = 8

    def __init__(self, source: Source) -> None:
        self.cursor = Cursor(source)
        self._line_end = b"\r\n" if source.head[1:2] == b"\r" else b"\n"

    def integer(self) -> int:
        return self.longs(1)[0]

    def number(self) -> float:
        try:
            return float(self._line(1))
        except ValueError:
            raise damaged(f"a number is misspelt before byte {self.cursor.position:,}") from None

    def longs(self, count: int) -> tuple[int, ...]:
        words = self._line(count).split() if count else []
        if len(words) != count or not all(word.removeprefix(b"-").isdigit() for word in words):
            raise damaged(f"a whole number is misspelt or missing before byte {self.cursor.position:,}")
        return tuple(map(int, words))

    def raw(self, length: int) -> bytes:
        data = self.cursor.take(length)
        self._end_raw(length)
        return data

    def storage(self, dtype: DType, count: int) -> Storage:
        if dtype.itemsize == 1 or count == 0:
            stored = _skip_storage(self.cursor, count)
            self._end_raw(count)
            return stored
        storage = TextStorage(self.cursor, dtype)
        if storage.nbytes != count * dtype.itemsize:
            raise damaged(f"a storage declares {count:,} values and holds {storage.nbytes // dtype.itemsize:,}")
        return storage

    def _line(self, numbers: int) -> bytes:
        line, is_whole = _up_to_line_end(self.cursor, numbers * _LONGEST_NUMBER)
        if not is_whole:
            raise damaged(f"the line at byte {self.cursor.position - len(line):,} is too long for its numbers")
        return line

    def _end_raw(self, length: int) -> None:
        """Whatever turned the line ends into CRLF also changed those among the raw bytes."""
        raw = self.cursor.source.chunks(self.cursor.position - length, length)
        is_changed = self._line_end == b"\r\n" and any(b"\n" in chunk for chunk in raw)
        if is_changed or (length and self.cursor.take(len(self._line_end)) != self._line_end):
            raise damaged(
                f"raw bytes do not end where declared, near byte {self.cursor.position:,}. "
                "An editor or git may have changed its line ends"
            )


class TextStorage:
    """One line of numbers, indexed in pieces so that each view of a flat parameter vector parses only its own."""

    def __init__(self, cursor: Cursor, dtype: DType) -> None:
        """Passes over the line, counting its numbers."""
        self._source, self._dtype = cursor.source, dtype
        self._firsts, self._positions = [0], [cursor.position]
        is_whole, most = False, 2 * _LONGEST_NUMBER
        while not is_whole:
            text, is_whole = _up_to_line_end(cursor, most)
            if not is_whole and b" " not in text:
                raise damaged(f"a number is misspelt before byte {cursor.position:,}")
            if not is_whole:
                cursor.position -= len(text) - text.rindex(b" ") - 1
            self._firsts.append(self._firsts[-1] + text.count(b" ") + is_whole)
            self._positions.append(cursor.position)
            most = min(most * 4, _LONGEST_PIECE)
        self.nbytes = self._firsts[-1] * dtype.itemsize

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        first, end = start // self._dtype.itemsize, (start + length) // self._dtype.itemsize
        while first < end:
            piece = bisect_right(self._firsts, first) - 1
            position, base = self._positions[piece], self._firsts[piece]
            last = min(end, self._firsts[piece + 1])
            words = self._source.read(position, self._positions[piece + 1] - position).split(b" ")
            yield self._pack(words[first - base : last - base])
            first = last

    def _pack(self, words: list[bytes]) -> bytes:
        parse = float if self._dtype.kind == "float" else int
        try:
            return struct.pack(f"<{len(words)}{STRUCT_CODES[self._dtype.name]}", *map(parse, words))
        except (ValueError, OverflowError, struct.error):
            with blaming(self._source.shown_as):
                raise damaged(f"a tensor holds text that is no {self._dtype} number") from None


Stream = BinaryStream | TextStream


def _up_to_line_end(cursor: Cursor, most: int) -> tuple[bytes, bool]:
    """The rest of the line, or its next `most` bytes; and whether the line ended."""
    text = cursor.take(min(most, cursor.remaining))
    line, line_end, rest = text.partition(b"\n")
    if not line_end and len(text) < most:
        raise truncated(cursor.what)
    cursor.position -= len(rest)
    return line, bool(line_end)


def _skip_storage(cursor: Cursor, nbytes: int) -> FileStorage:
    storage = FileStorage(cursor.source, cursor.position, nbytes)
    cursor.skip(nbytes)
    return storage


def _widened(narrow: FileStorage) -> Iterator[bytes]:
    for chunk in narrow.chunks(0, narrow.nbytes):
        count = len(chunk) // 4
        yield struct.pack(f"<{count}q", *struct.unpack(f"<{count}i", chunk))
