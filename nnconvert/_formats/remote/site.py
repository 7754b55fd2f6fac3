"""The files under one address that the user gave. A web server lists no folders, so they are asked for by name."""

import base64
import shutil
import tempfile
import weakref
from functools import cached_property, partial
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import httpx2

from nnconvert import _limits
from nnconvert._errors import UsageError
from nnconvert._formats.remote.client import Client, RefusedError
from nnconvert._formats.remote.ranges import Blocks, RemoteFile
from nnconvert._model.address import Address

Kind = Literal["file", "folder"]
_SIGN_IN = "If it needs a password, write the address as https://USER:PASSWORD@HOST/PATH."
_ADVICE: dict[int | str, str] = {
    401: _SIGN_IN,
    403: f"A signed address may have expired. {_SIGN_IN}",
    404: "There is no such file. Check the address.",
    "unreachable": "Check the address and the network.",
}


class Site:
    """Names are relative to `root`, with '' for the root itself. No name leads above it."""

    # An object store answers 403 for a file that it lacks, and for any but the one that an address was signed for.
    _ABSENT: tuple[int, ...] = (403, 404)

    def __init__(self, client: Client, root: Address, typed_name: str) -> None:
        self.client, self.root, self.typed_name = client, root, typed_name
        self._files: dict[str, RemoteFile] = {}
        self._blocks = Blocks()

    @classmethod
    def at(cls, address: Address) -> "Site":
        """The folder that holds the file at `address`."""
        try:
            url = httpx2.URL(address.typed or str(address))
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if not url.host:
            raise UsageError("this is no valid address. Write it as https://HOST/PATH.")
        headers = {}
        if url.userinfo:
            headers["Authorization"] = f"Basic {base64.b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
        session = httpx2.Client()
        site = cls(Client(session, url.copy_with(userinfo=b""), headers, _ADVICE), address.parent, address.name)
        weakref.finalize(site, session.close)
        return site

    def url(self, name: str) -> httpx2.URL:
        """Another name takes the place of the last segment. It is quoted, so that it is a path and nothing else."""
        home = self.client.home
        if name == self.typed_name:
            return home
        path, mark, query = home.raw_path.partition(b"?")
        return home.copy_with(raw_path=path[: path.rindex(b"/") + 1] + quoted(name).encode() + mark + query)

    def kind(self, name: str) -> Kind | None:
        if not name:
            return "folder"
        try:
            self.file(name).size  # noqa: B018
        except RefusedError as error:
            if error.status not in self._ABSENT or name == self.typed_name:
                raise
            return None
        return "file"

    def names_in(self, folder: str) -> list[str]:
        return []

    def file(self, name: str) -> RemoteFile:
        if name not in self._files:
            _limits.REMOTE_FILES.check(len(self._files) + 1)
            self._files[name] = self._new_file(name)
        return self._files[name]

    def _new_file(self, name: str) -> RemoteFile:
        return RemoteFile(self.client, self.url(name), self._blocks, partial(self._place_for_copy, name))

    def local_path(self, name: str) -> Path:
        """A copy of the file. The copies lie to one another as the files do."""
        return self.file(name).download().path

    def _place_for_copy(self, name: str) -> Path:
        path = self._copies / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    @cached_property
    def _copies(self) -> Path:
        folder = tempfile.mkdtemp(prefix="nnconvert-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def quoted(name: str, safe: str = "/") -> str:
    return quote(name, safe, errors="backslashreplace")
