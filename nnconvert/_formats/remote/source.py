"""A Source whose bytes lie on a server."""

import mmap
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from io import RawIOBase
from pathlib import Path

from nnconvert._errors import blaming, truncated
from nnconvert._formats.remote.site import Kind, Site
from nnconvert._model.address import Address
from nnconvert._model.source import CHUNK_BYTES, Source


class RemoteSource(Source):
    is_remote = True

    def __init__(self, site: Site, relative: str, shown_as: Address | None = None) -> None:
        self._site, self._relative = site, relative
        path = Address(site.root, relative)
        shown_as = shown_as or path
        path.source = shown_as.source = self
        self.path, self.shown_as = path, shown_as
        self.name = path.name if relative else path.name.partition("@")[0]

    @cached_property
    def _kind(self) -> Kind | None:
        with blaming(self.shown_as):
            return self._site.kind(self._relative)

    def exists(self) -> bool:
        return self._kind is not None

    def is_file(self) -> bool:
        return self._kind == "file"

    def is_folder(self) -> bool:
        return self._kind == "folder"

    def is_link(self) -> bool:
        return False

    @cached_property
    def parent(self) -> Source:
        return RemoteSource(self._site, self._relative.rpartition("/")[0])

    def __truediv__(self, name: str) -> Source:
        return RemoteSource(self._site, f"{self._relative}/{name}".strip("/"))

    def _holds(self, child: Source) -> bool:
        """There are no links here, but a colon would make a name pass for an address."""
        return ":" not in "".join(child.path.parts[len(self.path.parts) :])

    def entries(self) -> list[Source]:
        with blaming(self.shown_as):
            return [self / name for name in self._site.names_in(self._relative)]

    def find(self, pattern: str) -> list[str]:
        top, is_deep, _ = pattern.partition("/**/")
        if is_deep:
            return [f"{top}/{name}" for name in _all_files(self / top)]
        return [entry.name for entry in self.entries() if fnmatchcase(entry.name, pattern) and entry.is_file()]

    @cached_property
    def size(self) -> int:
        with blaming(self.shown_as):
            return self._site.file(self._relative).size

    def chunks(self, start: int, length: int) -> Iterator[bytes]:
        chunk = bytearray()
        with blaming(self.shown_as):
            if start + length > self.size:
                raise truncated("its data")
            for piece in self._site.file(self._relative).pieces(start, length):
                for at in range(0, len(piece), CHUNK_BYTES):
                    chunk += piece[at : at + CHUNK_BYTES]
                    if len(chunk) >= CHUNK_BYTES:
                        yield bytes(chunk[:CHUNK_BYTES])
                        del chunk[:CHUNK_BYTES]
        if chunk:
            yield bytes(chunk)

    def open(self) -> RawIOBase:
        return _Reader(self)

    def local_path(self) -> Path:
        with blaming(self.shown_as):
            return self._site.local_path(self._relative)

    def mapped(self) -> mmap.mmap:
        return Source(self.local_path(), self.shown_as).mapped()

    def copy_to(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.chunks(0, self.size))


def _all_files(folder: Source) -> Iterator[str]:
    for entry in folder.entries() if folder.is_folder() else ():
        if entry.is_file():
            yield entry.name
        yield from (f"{entry.name}/{name}" for name in _all_files(entry))


class _Reader(RawIOBase):
    """A Source as a file object."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._source.size}[whence]
        return self._position

    def readinto(self, buffer: "bytearray | memoryview", /) -> int:  # type: ignore[override]
        view = memoryview(buffer).cast("B")
        length = min(len(view), self._source.size - self._position)
        if length <= 0:
            return 0
        view[:length] = self._source.read(self._position, length)
        self._position += length
        return length
