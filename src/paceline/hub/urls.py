"""Downloading models that are named by a URL. Each gets a cache folder under `downloads/`."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from paceline.errors import DownloadError, ModelNotFoundError
from paceline.hub.folders import LocalModel
from paceline.model_files import shard_names
from paceline.storage import cache_folder, file_lock, read_cached_json, write_cache_file

_MAX_NAME_LENGTH = 200  # leaves room for a suffix within the usual limit of 255 bytes


class UrlModel:
    """A GGUF model at a URL, with its sibling shards, and the cached copy of them."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise ModelNotFoundError(f"The model's URL is malformed: {error}.") from error
        parent, _, last = parts.path.rpartition("/")
        names = shard_names(unquote(last))
        urls = [parts]
        if len(names) > 1:
            urls = [parts._replace(path=f"{parent}/{quote(name)}") for name in names]
        # The name is shown in messages and lists, so it leaves out any password or signature.
        self.name = urls[0]._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
        self._folder = _root() / hashlib.sha256(ascii(urls[0].geturl()).encode()).hexdigest()[:16]
        self._urls = {
            self._folder / _safe_file_name(name): shard.geturl()
            for name, shard in zip(names, urls, strict=True)
        }

    def find_cached(self) -> Path | None:
        """Return the path of the first shard, if all shards have been downloaded."""
        return next(iter(self._urls)) if all(path.is_file() for path in self._urls) else None

    def fetch(self, token: str | None, *, refresh: bool, progress: bool) -> Path:
        """Download the shards that are missing, and with `refresh` those that have changed."""
        from paceline.hub.client import hub_endpoint, hub_headers
        from paceline.hub.download import Download

        with file_lock(self._folder / "lock"):
            for path, url in self._urls.items():
                download = Download(
                    url,
                    path,
                    label=path.name,
                    headers=hub_headers(token) if url.startswith(f"{hub_endpoint()}/") else {},
                    validator_file=path.with_name(f"{path.name}.validator"),
                )
                if not path.is_file() or (refresh and not download.is_current()):
                    download.run(progress=progress)
                    self._require_gguf(path)
            first = next(iter(self._urls))
            record = {"name": self.name, "file": first.name}
            write_cache_file(self._folder / "source.json", json.dumps(record))
        return first

    def _require_gguf(self, path: Path) -> None:
        """Delete and refuse a download that is not GGUF, such as a login or preview page."""
        with path.open("rb") as file:
            magic = file.read(4)
        if magic != b"GGUF":
            path.unlink()
            raise DownloadError(f"{self.name} does not lead to a GGUF file.")


def downloaded_models() -> Iterator[LocalModel]:
    """Yield every model that was downloaded by URL."""
    for path in _root().glob("*/source.json"):
        if (record := read_cached_json(path)).keys() >= {"name", "file"}:
            yield LocalModel(record["name"], path.with_name(record["file"]), "url")


def _root() -> Path:
    return cache_folder() / "downloads"


def _safe_file_name(name: str) -> str:
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-_MAX_NAME_LENGTH:].lstrip(".")
    return name if name.lower().endswith(".gguf") else f"{name or 'model'}.gguf"
