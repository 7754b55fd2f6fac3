"""A file on disk that is read lazily, in byte ranges."""

import os
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

from nnconvert._errors import UnreadableError, blaming, truncated

# Small enough to stay in the processor's cache between the read, the checksum and the write.
CHUNK_BYTES = 1 << 20
HEAD_BYTES = 1024


class Source:
    """Holds no descriptor: each read opens the file, so threads need no lock and callers no `close`."""

    def __init__(self, path: Path, shown_as: Path | None = None) -> None:
        """`shown_as` is what the user named, where `path` is an unpacked copy."""
        self.path = path.absolute()
        self.shown_as = shown_as or path
        with self._open() as file:
            self._stamp = _stamp(file)
            self.head = file.read(HEAD_BYTES)
        self.size = self._stamp[0]

    def _open(self) -> "_WatchedFile":
        with blaming(self.shown_as):
            try:
                return _WatchedFile(self.path)
            except FileNotFoundError:
                raise UnreadableError("no such file. Check the name and the folder.") from None
            except OSError as error:
                raise UnreadableError(f"cannot be read: {error.strerror}.") from None

    def open(self) -> FileIO:
        """The file, unbuffered, provided that it still is the one whose offsets we hold."""
        file = self._open()
        file.check = self._require_unchanged
        self._require_unchanged(file)
        return file

    def copy_to(self, path: Path) -> None:
        import shutil

        shutil.copyfile(self.path, path)
        self.open().close()  # it was still the same file at the end

    def _require_unchanged(self, file: FileIO) -> None:
        if _stamp(file) != self._stamp:
            file.close()
            with blaming(self.shown_as):
                raise UnreadableError("the file changed while it was being read. Wait for its writer, then try again.")

    def require(self, start: int, length: int, what: str) -> None:
        """Checks a range that the file declares, before anything is allocated for it."""
        if start < 0 or length < 0 or start + length > self.size:
            with blaming(self.shown_as):
                raise truncated(what)

    def read(self, start: int, length: int, what: str = "its data") -> bytes:
        self.require(start, length, what)
        return b"".join(self.chunks(start, length))

    def chunks(self, start: int, length: int) -> Iterator[bytes]:
        with self.open() as file:
            file.seek(start)
            while length:
                wanted = min(length, CHUNK_BYTES)
                chunk = file.read(wanted)
                while len(chunk) < wanted and (more := file.read(wanted - len(chunk))):
                    chunk += more
                if len(chunk) < wanted:
                    with blaming(self.shown_as):
                        raise truncated("its data")
                length -= wanted
                yield chunk


class _WatchedFile(FileIO):
    """Checks after each read, since a writer may start at any time, and old and new bytes must never mix."""

    check: Callable[[FileIO], None] | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.check:
            self.check(self)
        return data


def _stamp(file: FileIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino
