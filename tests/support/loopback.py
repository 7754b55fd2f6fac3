"""A web server on 127.0.0.1 that can misbehave, and two of them as the Hub and its content network."""

import hashlib
import json
import re
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple
from urllib.parse import quote, unquote


class Request(NamedTuple):
    path: str  # as it was sent
    headers: dict


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body, after which the connection drops


class Server(ThreadingHTTPServer):
    """Serves `files` by path. Set `answer` to another function from a Request to a Reply."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.sent = {}, [], 0
        self.answer = self.serve

    def serve(self, request):
        data = self.files.get(unquote(request.path.partition("?")[0])[1:])
        return Reply(404, {}) if data is None else ranged(request, data)

    def handle_error(self, *_):
        pass  # a client may hang up


def ranged(request, data):
    headers = {"ETag": f'"{hash(data)}"'}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
    if not wanted:
        return Reply(200, headers, data)
    first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
    if first > last:
        return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
    return Reply(206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        request = Request(self.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.requests.append(request)
        reply = self.server.answer(request)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.close_connection = reply.cut_after is not None
        body = reply.body[: reply.cut_after] if self.command == "GET" else b""
        self.server.sent += len(body)
        with suppress(ConnectionError):
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def running():
    with Server() as server:
        Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Hub:
    """Holds the repository org/tiny. Its `commits` are dicts of files, and the last is `main`."""

    def __init__(self, front, content):
        self.front, self.content, self.commits = front, content, {}
        front.answer = self.answer

    def commit(self, files):
        name = f"{len(self.commits) + 1:040}"
        self.commits[name] = files
        return name

    def answer(self, request):
        found = re.fullmatch(r"(?:/api/models)?/org/tiny/(tree|resolve)/([^/?]+)/?([^?]*)(?:\?(\d+))?", request.path)
        if not found:
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        commit, path = max(self.commits) if found[2] == "main" else found[2], unquote(found[3])
        if commit not in self.commits:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if found[1] == "tree":
            return self.listing(request, files, f"{path}/" if path else "", int(found[4] or 0))
        if path not in files:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        digest = hashlib.sha256(files[path]).hexdigest()
        self.content.files[digest] = files[path]
        linked = {"X-Repo-Commit": commit, "X-Linked-Etag": digest, "X-Linked-Size": len(files[path])}
        return Reply(302, linked | {"Location": f"{self.content.url}/{digest}?name={quote(path)}"})

    def listing(self, request, files, folder, start):
        """Four entries a page."""
        names = sorted({folder + name[len(folder) :].split("/")[0] for name in files if name.startswith(folder)})
        entries = [{"path": name, "type": "file" if name in files else "directory"} for name in names]
        following = f'<{self.front.url}{request.path.partition("?")[0]}?{start + 4}>; rel="next"'
        link = following if start + 4 < len(entries) else None
        return Reply(200 if entries else 404, {"Link": link}, json.dumps(entries[start : start + 4]).encode())
