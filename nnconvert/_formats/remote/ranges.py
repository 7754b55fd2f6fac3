"""One file on a server, read in ranges. Reads in a row fetch ever further ahead, so that they take few requests."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from threading import Lock

import httpx2

from nnconvert._errors import UnreadableError
from nnconvert._formats.remote.client import Client, RefusedError, T
from nnconvert._model.source import Source

_BLOCK_BYTES = 1 << 14
_FIRST_BYTES = 2 * _BLOCK_BYTES
_GROWTH = 3
_MOST_REQUEST_BYTES = 32 << 20
_MOST_KEPT_BLOCKS = 2 * _MOST_REQUEST_BYTES // _BLOCK_BYTES
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,18})-\d+|\*)/(\d{1,18})")


class Blocks:
    """The latest blocks of all the files under one address, by file and position."""

    def __init__(self) -> None:
        self.kept: dict[tuple[str, int], bytes] = {}
        self._lock = Lock()

    def add(self, url: str, start: int, data: bytes) -> None:
        with self._lock:
            for at in range(0, len(data), _BLOCK_BYTES):
                self.kept[url, start + at] = data[at : at + _BLOCK_BYTES]
            for key in list(self.kept)[:-_MOST_KEPT_BLOCKS]:
                del self.kept[key]


class RemoteFile:
    def __init__(self, client: Client, url: httpx2.URL, blocks: Blocks, place_for_copy: Callable[[], Path]) -> None:
        self.local: Source | None = None  # a whole copy, which is read from then on
        self.first_headers = httpx2.Headers()  # of the server that was asked, before any redirect
        self._client, self._url, self._blocks, self._place_for_copy = client, url, blocks, place_for_copy
        self._key = str(url)
        self._location = url  # where its redirects led
        self._stamp: tuple[int, str | None] | None = None
        self._latest = range(0)
        self._lock = Lock()

    @property
    def size(self) -> int:
        if not self.local and not self._stamp:
            self._fetch(0, _FIRST_BYTES)
        if self.local:
            return self.local.size
        assert self._stamp
        return self._stamp[0]

    def pieces(self, start: int, length: int) -> Iterator[bytes | memoryview]:
        """The bytes of a range inside the file, in pieces of any size."""
        end = start + length
        while start < end and not self.local:
            first = start - start % _BLOCK_BYTES
            data = self._blocks.kept.get((self._key, first)) or self._fetch(first, self._reach(first, end))
            piece = memoryview(data)[start - first : end - first]
            start += len(piece)
            yield piece
        if self.local:
            yield from self.local.chunks(start, end - start)

    def download(self) -> Source:
        with self._lock:
            if not self.local:
                self.local = self._get(self._save, None)
        return self.local

    def _reach(self, start: int, needed: int) -> int:
        """Where a request from `start` is to end."""
        ahead = _GROWTH * len(self._latest) if start == self._latest.stop else 0
        end = min(max(needed + -needed % _BLOCK_BYTES, start + ahead), start + _MOST_REQUEST_BYTES, self.size)
        return next((at for at in range(start, end, _BLOCK_BYTES) if at > start and self._is_kept(at)), end)

    def _is_kept(self, position: int) -> bool:
        return (self._key, position) in self._blocks.kept

    def _fetch(self, start: int, end: int) -> bytes:
        """The range; or nothing, with `local` set, if the server can only send the whole."""
        parts, position = [], start
        while position < end:  # a server may send less than it was asked for
            part = self._get(partial(self._take, position, end), f"{position}-{end - 1}")
            if part is None:
                self.download()
                return b""
            parts.append(part)
            position, end = position + len(part), min(end, self.size)
            if not part and position < end:
                raise UnreadableError("the server sends no data for a range of the file. Download it first.")
        data = b"".join(parts)
        self._blocks.add(self._key, start, data)
        self._latest = range(start, end)
        return data

    def _get(self, take: Callable[[httpx2.Response], T], byte_range: str | None) -> T:
        if self._location != self._url:
            try:
                return self._client.get(self._location, take, byte_range)
            except RefusedError as error:
                if error.status == httpx2.codes.TOO_MANY_REQUESTS:
                    raise  # anything else may be a signed address that has expired
        return self._client.get(self._url, take, byte_range)

    def _take(self, start: int, end: int, reply: httpx2.Response) -> bytes | None:
        """The range, or its first part, out of a reply; None if the whole file is the better thing to ask for."""
        is_whole = reply.status_code == httpx2.codes.OK
        stated = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        size = _length(reply) if is_whole else int(stated[2]) if stated else None
        if size is None or _is_encoded(reply):
            return None
        self._require_unchanged(reply, size)
        if not is_whole and reply.status_code != httpx2.codes.PARTIAL_CONTENT:  # the range lies past the end
            return b""
        offset, body = int(stated[1] or 0) if stated and not is_whole else 0, bytearray()
        # From a server without ranges, a header is still had by hanging up early.
        is_header = offset == 0 and start == self._latest.stop and end <= _MOST_REQUEST_BYTES
        if offset != start and not is_header:
            return None
        for chunk in reply.iter_raw():
            body += chunk
            if len(body) > end - offset:  # a reply that is read to its end leaves the connection open
                break
        return bytes(memoryview(body)[start - offset : end - offset])

    def _save(self, reply: httpx2.Response) -> Source:
        if reply.status_code != httpx2.codes.OK:
            raise UnreadableError("the server sends only a part where the whole file was asked for. Download it first.")
        try:
            path = self._place_for_copy()
            with path.open("wb") as file:
                file.writelines(reply.iter_bytes())
        except OSError as error:
            raise UnreadableError(f"cannot download it: {error.strerror}. Set TMPDIR to a folder with room.") from None
        copy = Source(path)
        self._require_unchanged(reply, copy.size)
        return copy

    def _require_unchanged(self, reply: httpx2.Response, size: int) -> None:
        stamp = size, reply.headers.get("ETag", "").removeprefix("W/") or reply.headers.get("Last-Modified")
        if self._stamp is None:
            self._stamp, self.first_headers = stamp, (reply.history or [reply])[0].headers
        elif stamp != self._stamp:
            raise UnreadableError("the file changed on the server while it was being read. Try again.")
        self._location = reply.url


def _length(reply: httpx2.Response) -> int | None:
    length = reply.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def _is_encoded(reply: httpx2.Response) -> bool:
    """Then its lengths and ranges are those of the compressed bytes."""
    return reply.headers.get("Content-Encoding", "identity").lower() != "identity"
