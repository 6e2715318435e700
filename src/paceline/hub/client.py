"""The client for the Hugging Face hub: listing a repository, and downloading into the cache."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import httpx2
from huggingface_hub import hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from paceline.errors import DownloadError, ModelError, ModelNotFoundError
from paceline.hub.cache import RepoCache
from paceline.hub.download import Download, describe_error, wait_for_rate_limit
from paceline.hub.file_names import HEADER_BYTES, classify_files
from paceline.model_files import ModelSource, SourceFile
from paceline.storage import file_lock

_Get = Callable[[str | httpx2.URL], httpx2.Response]

# Seconds to wait for a listing, and for one that a cached model can start without. Judgements.
_LISTING_TIMEOUT = 15
_QUICK_TIMEOUT = 2
_RATE_LIMIT_RETRIES = 2
_SHA1_LENGTH, _SHA256_LENGTH = 40, 64
# Commits and file hashes become file names in the cache, so nothing else may pass for one.
_HASH = re.compile(rf"[0-9a-f]{{{_SHA1_LENGTH}}}|[0-9a-f]{{{_SHA256_LENGTH}}}")


@dataclass(frozen=True)
class HubRevision(ModelSource):
    """One commit of a repository on the hub, whose files are downloaded on first use."""

    commit: str
    cache: RepoCache
    headers: Mapping[str, str]
    progress: bool

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if not self.has_local([name]):
                self._fetch_one(name)
        self.cache.set_main(self.commit)

    def _fetch_one(self, name: str) -> None:
        file = self.files[name]
        if not _HASH.fullmatch(file.version):  # the hub masks hashes from those without access
            raise DownloadError(
                f"{self.name} is gated; accept its terms on the hub and set HF_TOKEN."
            )
        with file_lock(self.cache.lock_file(file)):
            if self.has_local([name]):
                return
            if not self.cache.blob(file).is_file():
                self._make_download(name).run(progress=self.progress)
                self.cache.record_download(file)
            self.cache.link(file, self.folder / name)

    def read_header(self, name: str) -> bytes:
        """Download the first `HEADER_BYTES` of the file `name`, or return b"" if that fails.

        A file that cannot be downloaded is an error only if it is chosen later.
        """
        try:
            return self._make_download(name).read_start(HEADER_BYTES)
        except ModelError:
            return b""

    def _make_download(self, name: str) -> Download:
        file = self.files[name]
        return Download(
            hf_hub_url(self.name, name, revision=self.commit, endpoint=hub_endpoint()),
            self.cache.blob(file),
            label=name,
            headers=self.headers,
            size=file.size,
            sha256=file.version if len(file.version) == _SHA256_LENGTH else None,
        )


def fetch_latest_revision(
    cache: RepoCache, token: str | None, *, progress: bool, quick: bool = False
) -> HubRevision:
    """Fetch the file listing of the newest commit on a repository's main branch, and cache it.

    A DownloadError means that the hub could not be reached or did not answer properly. With
    `quick`, the timeout is short and a rate limit is not waited out.
    """
    headers = hub_headers(token)
    commit, files = _list_files(cache.repo, partial(_get, headers=headers, quick=quick))
    folder = cache.snapshot_folder(commit)
    revision = HubRevision(cache.repo, folder, files, commit, cache, headers, progress)
    files = classify_files(files, revision.read_header)
    cache.store_listing(commit, files)
    cache.remove_stale_downloads(files)
    return replace(revision, files=files)


def hub_endpoint() -> str:
    chosen = os.environ.get("MODEL_ENDPOINT") or os.environ.get("HF_ENDPOINT")
    return (chosen or "https://huggingface.co").rstrip("/")


def hub_headers(token: str | None) -> dict[str, str]:
    """Build the headers of a hub request. The default token is HF_TOKEN or `hf auth login`'s."""
    return build_hf_headers(token=token, library_name="paceline")


def _list_files(repo: str, get: _Get) -> tuple[str, dict[str, SourceFile]]:
    """Return the newest commit of a repository, and its files.

    The hub's API is called directly, because huggingface_hub's listing has no timeout.
    """
    address, files = f"{hub_endpoint()}/api/models/{repo}", {}
    try:
        validate_repo_id(repo)
        commit = get(address).json()["sha"]
        if not _HASH.fullmatch(commit):
            raise ValueError("it named no commit")
        # Mirrors leave the sizes and hashes out of the answer above.
        for entry in _read_pages(f"{address}/tree/{commit}?recursive=true", get):
            if entry["type"] == "file" and _is_safe_path(entry["path"]):
                version = (entry.get("lfs") or entry)["oid"]
                files[entry["path"]] = SourceFile(entry["size"], version)
    except HFValidationError as error:
        raise ModelNotFoundError(f"{repo} is not a file, a folder or a repository name.") from error
    except httpx2.HTTPStatusError as error:
        raise _status_error(repo, error.response.status_code) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise DownloadError(
            f"Cannot reach {hub_endpoint()} to look up {repo}: {describe_error(error)}."
        ) from error
    except (ValueError, LookupError, TypeError) as error:
        raise DownloadError(f"{hub_endpoint()} did not answer as a model hub does.") from error
    return commit, files


def _read_pages(address: str, get: _Get) -> Iterator[dict[str, Any]]:
    response = get(address)
    yield from response.json()
    while link := response.links.get("next"):
        # A mirror may link to the hub's own next page, so only the link's query is used.
        response = get(httpx2.URL(address, query=httpx2.URL(link["url"]).query))
        yield from response.json()


def _get(address: str | httpx2.URL, headers: Mapping[str, str], *, quick: bool) -> httpx2.Response:
    timeout, retries = (_QUICK_TIMEOUT, 0) if quick else (_LISTING_TIMEOUT, _RATE_LIMIT_RETRIES)

    def ask() -> httpx2.Response:
        return httpx2.get(address, headers=headers, timeout=timeout, follow_redirects=True)

    response = ask()
    for _ in range(retries):
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            wait_for_rate_limit(response)
            response = ask()
    return response.raise_for_status()


def _status_error(repo: str, status: int) -> ModelError:
    # The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return ModelNotFoundError(
            f"{repo} is not a file or folder here, nor a repository that the hub shows you "
            f"(HTTP {status}); check the spelling, or set HF_TOKEN if it is private."
        )
    return DownloadError(f"{hub_endpoint()} answered HTTP {status} when asked for {repo}.")


def _is_safe_path(name: str) -> bool:
    """Whether a file name from the hub stays inside the folder that it is joined to."""
    paths = PurePosixPath(name), PureWindowsPath(name)
    return "\0" not in name and not any(path.anchor or ".." in path.parts for path in paths)
