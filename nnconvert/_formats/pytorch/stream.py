"""Pickles and raw data that lie in a row."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nnconvert._errors import truncated
from nnconvert._formats.parsing.unpickle import Builder, Unpickler
from nnconvert._model.source import Source


class Stream:
    def __init__(self, builder: Builder, data: bytes | mmap.mmap) -> None:
        self.data, self.position, self.end = data, 0, len(data)
        self._unpickler = Unpickler(data, builder)

    def move_to(self, start: int, length: int) -> None:
        self.position, self.end = start, min(start + length, len(self.data))

    def load(self, persistent: Callable[[Any], Any] | None = None) -> Any:
        value, self.position = self._unpickler.load(self.position, persistent)
        return value

    def skip(self, length: int) -> int:
        """Passes over `length` bytes and returns where they start."""
        if length < 0 or self.position + length > self.end:
            raise truncated("a tensor's data")
        self.position += length
        return self.position - length

    def unread_notes(self) -> list[str]:
        """Several values can be saved to one open file."""
        left = self.end - self.position
        return [f"{left:,} bytes follow the first saved value, and were not read"] if left else []

    def integer(self, width: int = 8) -> int:
        start = self.skip(width)
        return int.from_bytes(self.data[start : start + width], "little")


@contextmanager
def file_stream(builder: Builder, source: Source) -> Iterator[Stream]:
    """A pickle does not say how long it is, and a map reads only the pages that are touched."""
    with source.mapped() as data:
        yield Stream(builder, data)
