"""A repository on the Hugging Face Hub. Its own client gives the endpoint, the token, the cache and offline mode."""

import json
import re
from pathlib import Path, PurePosixPath

import httpx2
from huggingface_hub import HfUri, constants, get_session, hf_hub_download, parse_hf_uri
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UsageError
from nnconvert._formats.remote.client import Client, RefusedError
from nnconvert._formats.remote.ranges import RemoteFile
from nnconvert._formats.remote.site import Kind, Site, quoted
from nnconvert._model.address import Address
from nnconvert._model.source import Source, is_plain_name

_COMMIT = re.compile("[0-9a-f]{40}")
_SIGN_IN = "sign in with `hf auth login`, or set HF_TOKEN."
_NO_REPOSITORY = f"The repository does not exist, or it is private. Check its name, or {_SIGN_IN}"
_ADVICE: dict[int | str, str] = {
    401: _NO_REPOSITORY,
    403: f"You may not read this repository. Check its name, or {_SIGN_IN}",
    404: "There is no such repository, revision or file. Check the address.",
    "RepoNotFound": _NO_REPOSITORY,
    "GatedRepo": f"The repository is gated. Accept its terms on its page, and {_SIGN_IN}",
    "RevisionNotFound": "The repository has no such revision. Check what follows the @.",
    "EntryNotFound": "The repository has no such file. Check the path.",
    "unreachable": "Check the network, or set HF_HUB_OFFLINE=1 to read from the cache.",
}
_NOT_CACHED = "it is not in the Hugging Face cache, and offline mode is on. Unset HF_HUB_OFFLINE."


def repository_at(address: Address) -> "Repository | None":
    """The repository of an hf:// address, or of a page or a download link of the Hub; None for any other address."""
    is_web = address.parts[0] != "hf:"
    if is_web and not (address.typed or str(address)).startswith(f"{constants.ENDPOINT}/"):
        return None
    try:
        uri = parse_hf_uri(str(address).partition("?")[0].rstrip("/"), constants.ENDPOINT)
    except ValueError:
        uri = None
    if uri and uri.type in ("model", "dataset", "space") and is_plain_name(uri.path_in_repo):
        return Repository(uri)
    if is_web:
        return None
    raise UsageError("this is no address on the Hub. Write it as hf://ORG/REPO[@REVISION][/PATH].")


class Repository(Site):
    """The first file that is read tells the commit, and all others are then taken from that commit."""

    _ABSENT = (404,)

    def __init__(self, uri: HfUri) -> None:
        token = get_token_to_send(None)  # `build_hf_headers` would make a request of its own, for telemetry
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        client = Client(
            get_session(), httpx2.URL(constants.ENDPOINT), headers, _ADVICE, constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        self._prefix = "" if uri.type == "model" else f"{uri.type}s/"
        revision = f"@{quoted(uri.revision, safe='')}" if uri.revision else ""
        super().__init__(client, Address("hf:", f"{self._prefix}{uri.id}{revision}"), uri.path_in_repo)
        self._uri, self._revision = uri, uri.revision or "main"
        self._cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=uri.id, repo_type=uri.type))
        self._listings: dict[str, dict[str, Kind]] = {}
        self._is_offline = constants.is_offline_mode()
        if self._is_offline:
            if (reference := self._cache / "refs" / self._revision).is_file():
                self._revision = reference.read_text().strip()
            if not self._cached(uri.path_in_repo).exists():
                raise UnreadableError(_NOT_CACHED)

    def url(self, name: str) -> httpx2.URL:
        revision = quoted(self._revision, safe="")
        return httpx2.URL(f"{constants.ENDPOINT}/{self._prefix}{self._uri.id}/resolve/{revision}/{quoted(name)}")

    def kind(self, name: str) -> Kind | None:
        path = PurePosixPath(name)
        if not name:
            self._listing("")
            return "folder"
        if path.suffix and not self._listings and not self._is_offline:  # likely a file, which saves the listing
            try:
                return super().kind(name)
            except RefusedError as error:
                if error.status not in self._ABSENT:
                    raise
        folder = name.rpartition("/")[0]
        is_in_a_folder = not folder or name == self.typed_name or self.kind(folder) == "folder"
        kind = self._listing(folder).get(path.name) if is_in_a_folder else None
        if kind is None and name == self.typed_name:
            raise UnreadableError("the repository has no such file or folder. Check the path.")
        return kind

    def names_in(self, folder: str) -> list[str]:
        return sorted(self._listing(folder))

    def _listing(self, folder: str) -> dict[str, Kind]:
        if folder not in self._listings:
            self._listings[folder] = self._list_cache(folder) if self._is_offline else self._list_hub(folder)
        return self._listings[folder]

    def _list_cache(self, folder: str) -> dict[str, Kind]:
        return {path.name: "folder" if path.is_dir() else "file" for path in self._cached(folder).glob("*")}

    def _list_hub(self, folder: str) -> dict[str, Kind]:
        tree = f"{constants.ENDPOINT}/api/{self._uri.type}s/{self._uri.id}/tree/{quoted(self._revision, safe='')}"
        page: str | None = f"{tree}/{quoted(folder, safe='')}" if folder else tree
        kinds: dict[str, Kind] = {}
        while page:
            listed, page = self.client.get(httpx2.URL(page), _read_page)
            if listed.keys() <= kinds.keys():
                break
            kinds |= listed
            _limits.REMOTE_FILES.check(len(kinds))
        return kinds

    def _new_file(self, name: str) -> RemoteFile:
        file = super()._new_file(name)
        if not _COMMIT.fullmatch(self._revision) and not self._is_offline:
            file.size  # noqa: B018
            if _COMMIT.fullmatch(commit := file.first_headers.get("X-Repo-Commit", "")):
                self._revision = commit
        if _COMMIT.fullmatch(self._revision) and self._cached(name).is_file():
            file.local = Source(self._cached(name), self.root / name)
        elif self._is_offline:
            raise UnreadableError(_NOT_CACHED)
        return file

    def _cached(self, name: str) -> Path:
        return self._cache / "snapshots" / self._revision / name

    def local_path(self, name: str) -> Path:
        """The file in the Hub's cache, where other programs and later runs find it."""
        file, path = self.file(name), self._cached(name)
        if not path.is_file():
            try:  # by the revision that was typed, so that offline mode finds it under that name
                path = Path(hf_hub_download(self._uri.id, name, repo_type=self._uri.type, revision=self._uri.revision))
            except (OSError, ValueError, httpx2.HTTPError) as error:
                reason = getattr(error, "strerror", None) or type(error).__name__
                raise UnreadableError(f"the Hub's client could not download it ({reason}). Try again.") from error
            if _COMMIT.fullmatch(self._revision) and self._revision not in path.parts:
                raise UnreadableError("the repository changed on the server while it was being read. Try again.")
        file.local = Source(path, self.root / name)
        return path


def _read_page(reply: httpx2.Response) -> tuple[dict[str, Kind], str | None]:
    """The entries on one page of a listing, and the address of the next."""
    try:
        kinds: dict[str, Kind] = {
            PurePosixPath(entry["path"]).name: "folder" if entry["type"] == "directory" else "file"
            for entry in json.loads(reply.read())
        }
    except (ValueError, LookupError, TypeError):
        raise UnreadableError("the server's reply is no list of files. Check HF_ENDPOINT.") from None
    plain = {name: kind for name, kind in kinds.items() if name and is_plain_name(name)}
    return plain, reply.links.get("next", {}).get("url")
