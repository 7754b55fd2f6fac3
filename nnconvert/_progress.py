"""How long operations tell their caller where they are."""

from collections.abc import Callable, Iterable, Iterator, Sized
from threading import Lock
from typing import TypeVar

# Called with the work done and the work in all, in any one unit.
Progress = Callable[[int, int], object]
_Piece = TypeVar("_Piece", bound=Sized)


class Meter:
    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self._lock = Lock()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            if self._progress:
                self._progress(self._done, self._total)

    def track(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        for piece in pieces:
            yield piece
            self.advance(len(piece))
