"""Where a tensor's bytes come from. Views share one Storage object, which is how ties are seen."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from nnconvert._errors import UnreadableError, blaming, damaged
from nnconvert._model.source import CHUNK_BYTES, Source

Bytes = bytes | bytearray | memoryview


class Storage(Protocol):
    nbytes: int

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        """The range in pieces of about CHUNK_BYTES, none of which splits an element or is changed later."""


class FileStorage:
    """A range of a file. With a `crc`, a read that ends without an error was a sound one."""

    __slots__ = ("__weakref__", "_is_checked", "crc", "nbytes", "source", "start")

    def __init__(self, source: Source, start: int, nbytes: int, crc: int | None = None) -> None:
        source.require(start, nbytes, "a tensor's data")
        self.source, self.start, self.nbytes, self.crc = source, start, nbytes, crc
        self._is_checked = False

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        if self.crc is not None and not self._is_checked:
            whole = checked(self.source.chunks(self.start, self.nbytes), self.crc, self.source)
            if length == self.nbytes:
                yield from whole
                self._is_checked = True
                return
            for _ in whole:  # the CRC covers all views together, so the first view pays for one pass
                pass
            self._is_checked = True
        yield from self.source.chunks(self.start + start, length)


class MemoryStorage:
    __slots__ = ("data", "nbytes")

    def __init__(self, data: Bytes) -> None:
        self.data, self.nbytes = data, len(data)

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        view = memoryview(self.data)[start : start + length]
        return (view[at : at + CHUNK_BYTES] for at in range(0, length, CHUNK_BYTES))


class ComputedStorage:
    """Bytes that `produce` makes anew for each read, such as a cast. Suits one reader of the whole."""

    __slots__ = ("__weakref__", "nbytes", "produce")

    def __init__(self, nbytes: int, produce: Callable[[], Iterable[Bytes]]) -> None:
        self.nbytes, self.produce = nbytes, produce

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        position = 0
        for piece in self.produce():  # to its end, where a CRC is checked
            first, last = max(start - position, 0), min(start + length - position, len(piece))
            if first < last:
                yield from MemoryStorage(piece).chunks(first, last - first)
            position += len(piece)


class MissingStorage:
    """Data that the file points to and we cannot reach. Its tensors can still be listed."""

    __slots__ = ("__weakref__", "nbytes", "problem", "source")

    def __init__(self, source: Source, nbytes: int, problem: str) -> None:
        self.source, self.nbytes, self.problem = source, nbytes, problem

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        with blaming(self.source.shown_as):
            raise UnreadableError(self.problem)


def checked(chunks: Iterable[bytes], crc: int, source: Source) -> Iterator[bytes]:
    """Passes `chunks` on, and raises after the last if their CRC-32 is not `crc`."""
    from zlib_ng.zlib_ng import crc32

    found = 0
    for chunk in chunks:
        found = crc32(chunk, found)
        yield chunk
    if found != crc:
        with blaming(source.shown_as):
            raise damaged("stored data fails its CRC check")
