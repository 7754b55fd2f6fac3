"""A deflated zip member as a Storage that streams."""

import zlib
from collections.abc import Iterator
from functools import lru_cache
from io import RawIOBase

from nnconvert._errors import blaming, damaged
from nnconvert._model.source import CHUNK_BYTES, Source
from nnconvert._model.storage import Bytes, ComputedStorage, MemoryStorage, checked

_INPUT_BYTES = 1 << 15
_BEST_RATIO = 1032  # no deflate stream expands further
_MOST_BOOKMARKS = 256  # each holds about 60 kB


class _Inflater:
    """A place in the stream."""

    def __init__(self, position: int, end: int, state: "zlib._Decompress | None" = None) -> None:
        self.position, self.end = position, end
        self.state = state or zlib.decompressobj(-zlib.MAX_WBITS)

    def copy(self) -> "_Inflater":
        return _Inflater(self.position, self.end, self.state.copy())

    def take(self, file: RawIOBase, length: int) -> bytes:
        """Fewer than `length` bytes only where the stream ends."""
        parts = []
        while length and not self.state.eof:
            file.seek(self.position)
            data = file.read(min(_INPUT_BYTES, self.end - self.position))
            try:
                parts.append(self.state.decompress(data, length))
            except zlib.error:
                raise damaged("compressed data is corrupt") from None
            if not data and not parts[-1]:
                break
            self.position += len(data) - len(self.state.unconsumed_tail)
            length -= len(parts[-1])
        return b"".join(parts)


class DeflatedStorage:
    """The first small view checks the whole and leaves bookmarks, so that later views inflate only their part."""

    def __init__(self, source: Source, start: int, stored_bytes: int, nbytes: int, crc: int | None) -> None:
        if nbytes > _BEST_RATIO * (stored_bytes + 1):
            raise damaged(f"a zip member declares {nbytes:,} bytes, more than its {stored_bytes:,} can inflate to")
        self.source, self.start, self.nbytes, self.crc = source, start, nbytes, crc
        self._range = start, start + stored_bytes
        self._spacing = (nbytes // (_MOST_BOOKMARKS * CHUNK_BYTES) + 1) * CHUNK_BYTES
        self._bookmarks: list[_Inflater] = []

    def head(self, length: int) -> bytes:
        with self.source.open() as file:
            return _Inflater(*self._range).take(file, length)

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        if 2 * length >= self.nbytes:
            yield from ComputedStorage(self.nbytes, self._whole).chunks(start, length)
            return
        if not self._bookmarks:
            bookmarks: list[_Inflater] = []
            for _ in self._whole(bookmarks):
                pass
            self._bookmarks = bookmarks
        end = start + length
        while start < end:
            index, skip = divmod(start, self._spacing)
            count = min(end - start, self._spacing - skip)
            yield from MemoryStorage(_section(self.source, self._bookmarks[index], self._spacing)).chunks(skip, count)
            start += count

    def _whole(self, bookmarks: list[_Inflater] | None = None) -> Iterator[bytes]:
        pieces = self._inflate(bookmarks)
        return pieces if self.crc is None else checked(pieces, self.crc, self.source)

    def _inflate(self, bookmarks: list[_Inflater] | None) -> Iterator[bytes]:
        inflater = _Inflater(*self._range)
        with self.source.open() as file, blaming(self.source.shown_as):
            for at in range(0, self.nbytes, CHUNK_BYTES):
                if bookmarks is not None and at % self._spacing == 0:
                    bookmarks.append(inflater.copy())
                wanted = min(CHUNK_BYTES, self.nbytes - at)
                piece = inflater.take(file, wanted)
                if len(piece) < wanted:
                    raise damaged(f"a zip member inflates to less than the {self.nbytes:,} bytes that it declares")
                yield piece
            if inflater.take(file, 1):
                raise damaged(f"a zip member inflates to more than the {self.nbytes:,} bytes that it declares")


@lru_cache(maxsize=2)  # neighbouring views mostly lie in one section
def _section(source: Source, bookmark: _Inflater, length: int) -> bytes:
    with source.open() as file:
        return bookmark.copy().take(file, length)
