"""A file that is read lazily, in byte ranges, or a folder of them. Readers reach the disk through nothing else."""

import mmap
import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from io import FileIO, RawIOBase
from pathlib import Path, PureWindowsPath

from nnconvert._errors import UnreadableError, blaming, truncated

# Small enough to stay in the processor's cache between the read, the checksum and the write.
CHUNK_BYTES = 1 << 20
HEAD_BYTES = 1024


class Source:
    """A place that need not exist. It holds no descriptor, so threads need no lock and callers no `close`."""

    is_remote = False  # true where each read is a request, so that a reader should make few

    def __init__(self, path: Path, shown_as: Path | None = None) -> None:
        """`shown_as` is what the user named, where `path` is an unpacked copy."""
        self.path = path.absolute()
        self.shown_as = shown_as or path
        self.name = self.shown_as.name

    def local_path(self) -> Path:
        """A file on this machine with the same bytes, for a library that takes nothing else."""
        return self.path

    def exists(self) -> bool:
        return self.path.exists()

    def is_file(self) -> bool:
        return self.path.is_file()

    def is_folder(self) -> bool:
        return self.path.is_dir()

    def is_link(self) -> bool:
        return self.path.is_symlink()

    @cached_property
    def parent(self) -> "Source":
        return Source(self.path.parent, self.shown_as.parent)

    def __truediv__(self, name: str) -> "Source":
        """What lies in this folder under a name of our own. A name from a file goes through `child`."""
        return Source(self.path / name, self.shown_as / name)

    def child(self, name: str) -> "Source":
        """What lies in this folder under a name from a file, which may not lead out of it."""
        child = self / "/".join(PureWindowsPath(name).parts)
        if not is_plain_name(name) or not self._holds(child):
            raise UnreadableError(
                f"it names {name!r}, which is outside the model's folder and was not read. "
                "Put that file beside the model and correct the name."
            )
        return child

    def _holds(self, child: "Source") -> bool:
        return _stays_inside(child.path, self.path)

    def sibling(self, name: str) -> "Source":
        """A file that this one names, such as a shard."""
        return self.parent.child(name)

    def entries(self) -> list["Source"]:
        """All that this folder holds, by name."""
        try:
            return [self / path.name for path in sorted(self.path.iterdir())]
        except OSError as error:
            raise UnreadableError(f"cannot be read: {error.strerror}.") from None

    def find(self, pattern: str) -> list[str]:
        """The names of the files in and below this folder that fit a glob."""
        return [path.relative_to(self.path).as_posix() for path in self.path.glob(pattern) if path.is_file()]

    @cached_property
    def head(self) -> bytes:
        return self.start(HEAD_BYTES)

    @cached_property
    def size(self) -> int:
        return self._stamp[0]

    @cached_property
    def _stamp(self) -> tuple[int, int, int]:
        with self._open() as file, blaming(self.shown_as):
            if not file.seekable():
                raise UnreadableError("this is a pipe, which can be read only once. Save it to a file first.")
            return _stamp(file)

    def _open(self) -> "_WatchedFile":
        with blaming(self.shown_as):
            try:
                return _WatchedFile(self.path)
            except FileNotFoundError:
                raise UnreadableError("no such file. Check the name and the folder.") from None
            except OSError as error:
                raise UnreadableError(f"cannot be read: {error.strerror}.") from None

    def open(self) -> RawIOBase:
        """The file, unbuffered, provided that it still is the one whose offsets we hold."""
        file = self._open()
        file.check = self._require_unchanged
        self._require_unchanged(file)
        return file

    def mapped(self) -> mmap.mmap:
        """The whole file as a buffer, of which only the pages that are touched are read."""
        with self.open() as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def copy_to(self, path: Path) -> None:
        import shutil

        with self.open():
            shutil.copyfile(self.local_path(), path)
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

    def start(self, most: int) -> bytes:
        """The first bytes, up to `most` of them."""
        return self.read(0, min(most, self.size))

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


def is_plain_name(name: str) -> bool:
    """Whether a name from a file, as it is spelt, lies inside the folder that it is joined to."""
    spelt = PureWindowsPath(name)  # knows both separators and drive letters
    return not (spelt.anchor or ".." in spelt.parts or "\0" in name)


def _stays_inside(path: Path, folder: Path) -> bool:
    """Whether links lead no further than the folder, or a Hugging Face cache's from snapshots/<commit>/ to its blobs.

    Those lie in <cache>/<repository>/blobs/, or in the store that all repositories share, <cache>/blobs/<xx>/.
    """
    try:
        target, home = path.resolve(), folder.resolve()
    except RuntimeError:  # a loop of links
        return False
    if target.is_relative_to(home):
        return True
    repositories = [parent.parent for parent in home.parents if parent.name == "snapshots"]
    blobs = [repository / "blobs" for repository in repositories]
    if re.fullmatch("[0-9a-f]{64}", target.name):
        blobs += [repository.parent / "blobs" / target.name[:2] for repository in repositories]
    return any(target.parent == store.resolve() for store in blobs)


def _stamp(file: FileIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino
