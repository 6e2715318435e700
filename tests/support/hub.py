"""A stand-in for the Hugging Face hub on loopback, which can be told to misbehave."""

import hashlib
import json
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest
from huggingface_hub import constants


class ReceivedRequest(NamedTuple):
    """A request that the stand-in hub received."""

    path: str
    range: str | None
    authorization: str | None


@dataclass
class Repo:
    files: dict[str, bytes]
    token: str | None = None  # needed for everything
    gated: bool = False  # the listing is public, and only the files need the token

    @property
    def commit(self):
        sums = sorted((name, zlib.crc32(data)) for name, data in self.files.items())
        return hashlib.sha1(repr(sums).encode()).hexdigest()


@dataclass
class Hub:
    """The contents and the faults of a stand-in hub, and the requests that it has received."""

    url: str = ""
    repos: dict[str, Repo] = field(default_factory=dict)
    # Files at /files/<name>. Large hub files are redirected there, under another host name.
    plain_files: dict[str, bytes] = field(default_factory=dict)
    requests: list[ReceivedRequest] = field(default_factory=list)
    cut_at: int | None = None  # never send a byte beyond this offset
    bytes_per_response: int | None = None
    honours_ranges: bool = True
    corrupts: bool = False
    status: int | None = None  # answer everything with this
    # Answer the next request whose path has the key with 429, and these headers.
    rate_limits: dict[str, dict[str, str]] = field(default_factory=dict)
    hangs_on: str | None = None  # never answer a request whose path has this
    missing: str | None = None  # answer 404 for a listed file whose name has this
    page_size: int = 1000  # entries in a page of a listing
    closed: threading.Event = field(default_factory=threading.Event)

    def add(self, name, files, **options):
        self.repos[name] = Repo(files, **options)

    def add_folder(self, name, folder):
        self.add(name, {path.name: path.read_bytes() for path in folder.iterdir()})

    def fetched(self):
        """The names of the repository files that were asked for, not counting just a header."""
        whole = (seen for seen in self.requests if not (seen.range or "").startswith("bytes=0-"))
        paths = (seen.path for seen in whole if "/resolve/" in seen.path)
        return [path.split("/", 5)[5] for path in paths]


def _is_large(name):
    return name.endswith((".gguf", ".safetensors"))


def _tree_entry(name, data):
    blob_id = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": blob_id}
    if _is_large(name):
        sha256 = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 134}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(
            ReceivedRequest(path, self.headers["Range"], self.headers["Authorization"])
        )
        if hub.status:
            return self._reply(hub.status)
        if limited := next((part for part in hub.rate_limits if part in path), None):
            return self._reply(429, headers=hub.rate_limits.pop(limited))
        if hub.hangs_on and hub.hangs_on in path:
            return hub.closed.wait()
        if hub.missing and hub.missing in path:
            return self._reply(404)
        match path.split("/")[1:]:
            case ["files", *name] if "/".join(name) in hub.plain_files:
                self._send_file(hub.plain_files["/".join(name)])
            case ["api", "models", owner, name, *rest]:
                self._describe(f"{owner}/{name}", rest)
            case [owner, name, "resolve", commit, *file]:
                self._resolve(hub.repos.get(f"{owner}/{name}"), commit, "/".join(file))
            case _:
                self._reply(404)
        return None

    def _authorized(self, repo):
        return repo and (not repo.token or self.headers["Authorization"] == f"Bearer {repo.token}")

    def _describe(self, name, route):
        repo = self.server.hub.repos.get(name)
        if not (self._authorized(repo) or (repo and repo.gated)):
            self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif route[:1] == ["tree"]:
            self._send_page([_tree_entry(*file) for file in repo.files.items()])
        else:
            self._reply(200, json.dumps({"id": name, "sha": repo.commit}))

    def _send_page(self, entries):
        hub, address = self.server.hub, urlsplit(self.path)
        start = int(parse_qs(address.query).get("cursor", [0])[0])
        end = start + hub.page_size
        link = {"Link": f'<{hub.url}{address.path}?recursive=true&cursor={end}>; rel="next"'}
        self._reply(200, json.dumps(entries[start:end]), link if end < len(entries) else {})

    def _resolve(self, repo, commit, name):
        if not self._authorized(repo):
            self._reply(401)
        elif commit != repo.commit or name not in repo.files:
            self._reply(404)
        elif _is_large(name):
            stored = f"{commit}/{name}"
            self.server.hub.plain_files[stored] = repo.files[name]
            location = f"http://localhost:{self.server.server_port}/files/{quote(stored)}"
            self._reply(302, headers={"Location": location})
        else:
            self._send_file(repo.files[name])

    def _send_file(self, data):
        hub, start, status = self.server.hub, 0, 200
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        unchanged = self.headers["If-Range"] in (None, headers["ETag"])
        if self.headers["Range"] and hub.honours_ranges and unchanged:
            start, status = int(self.headers["Range"].removeprefix("bytes=").split("-")[0]), 206
            if start >= len(data):
                return self._reply(416, headers={"Content-Range": f"bytes */{len(data)}"})
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        headers["Content-Length"] = len(data) - start
        body = (data[::-1] if hub.corrupts else data)[start : hub.cut_at]
        return self._reply(status, body[: hub.bytes_per_response], headers)

    def _reply(self, status, body=b"", headers=None):
        body = body.encode() if isinstance(body, str) else body
        with suppress(ConnectionError):  # a client may want only the headers
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(folder):
    """Serve an empty hub, and point Paceline at it and at fresh caches inside `folder`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.hub = Hub(f"http://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MODEL_ENDPOINT", "HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            patch.delenv(name, raising=False)
        patch.setenv("HF_ENDPOINT", server.hub.url)
        patch.setenv("LLAMA_CACHE", str(folder / "hub"))
        patch.setenv("HOME", str(folder / "home"))  # where other programs keep their models
        patch.setenv("OLLAMA_MODELS", str(folder / "ollama"))
        patch.setenv("PACELINE_CACHE", str(folder / "paceline"))
        # huggingface_hub read these when it was imported. Its telemetry would call the real hub.
        for name, value in (
            ("HF_HUB_DISABLE_TELEMETRY", True),
            ("HF_TOKEN_PATH", str(folder / "no-token")),
        ):
            patch.setenv(name, str(value))
            patch.setattr(constants, name, value)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("paceline.hub.download._RETRY_PAUSES", (0, 0))
        try:
            yield server.hub
        finally:
            server.hub.closed.set()
            server.shutdown()
            server.server_close()
