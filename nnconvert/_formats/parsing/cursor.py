"""Sequential reading for binary parsers, with every length checked against the bytes that are left."""

from struct import Struct
from typing import Any

from nnconvert._model.source import Source

_WINDOW_BYTES = 1 << 14


class Cursor:
    """Reads through a small window, so that skipping over weights costs neither time nor memory."""

    def __init__(self, source: Source, position: int = 0, what: str = "its structure") -> None:
        """`what` completes the message 'it ends inside ...', and may be changed along the way."""
        self.source, self.position, self.what = source, position, what
        self._window, self._window_start = b"", 0

    @property
    def remaining(self) -> int:
        return self.source.size - self.position

    def take(self, length: int) -> bytes:
        at = self.position - self._window_start
        if at < 0 or length < 0 or at + length > len(self._window):
            self.source.require(self.position, length, self.what)
            self._window = self.source.read(self.position, max(length, min(_WINDOW_BYTES, self.remaining)))
            self._window_start, at = self.position, 0
        self.position += length
        return self._window[at : at + length]

    def unpack(self, layout: Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def skip(self, length: int) -> int:
        """Passes over `length` bytes and returns where they start."""
        self.source.require(self.position, length, self.what)
        self.position += length
        return self.position - length
