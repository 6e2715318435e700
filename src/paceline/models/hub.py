"""Asking the hub what a repository holds, and fetching its files into the standard cache."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import PurePosixPath, PureWindowsPath

import httpx2
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from paceline.errors import DownloadError, ModelError, ModelNotFoundError
from paceline.models.download import Download, describe
from paceline.models.hub_cache import RepoCache
from paceline.models.hub_settings import hub_endpoint
from paceline.models.source import Source, SourceFile
from paceline.models.storage import locked

_LISTING_TIMEOUT = 15
_SHA1_LENGTH, _SHA256_LENGTH = 40, 64
# Commits and file hashes become names in the cache.
_HASH = re.compile(rf"[0-9a-f]{{{_SHA1_LENGTH}}}|[0-9a-f]{{{_SHA256_LENGTH}}}")


@dataclass(frozen=True)
class Revision(Source):
    """A commit on the hub, whose files are downloaded when they are first needed."""

    commit: str
    cache: RepoCache
    headers: Mapping[str, str]
    progress: bool

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if not self.holds([name]):
                self._fetch_one(name)
        self.cache.advance_main(self.commit)

    def _fetch_one(self, name: str) -> None:
        file = self.files[name]
        if not _HASH.fullmatch(file.version):  # the hub masks hashes from those without access
            raise DownloadError(
                f"{self.name} is gated; accept its terms on the hub and set HF_TOKEN."
            )
        with locked(self.cache.lock_file(file)):
            if self.holds([name]):
                return
            if not self.cache.blob(file).is_file():
                Download(
                    hf_hub_url(self.name, name, revision=self.commit, endpoint=hub_endpoint()),
                    self.cache.blob(file),
                    label=name,
                    headers=self.headers,
                    size=file.size,
                    sha256=file.version if len(file.version) == _SHA256_LENGTH else None,
                ).run(progress=self.progress)
            self.cache.link(file, self.folder / name)


def latest_revision(cache: RepoCache, token: str | None, *, progress: bool) -> Revision:
    """The head of the main branch. A DownloadError means that the hub could not be asked."""
    commit, files = _list_files(cache.repo, token)
    cache.remember(commit, files)
    folder = cache.snapshot_folder(commit)
    return Revision(cache.repo, folder, files, commit, cache, hub_headers(token), progress)


def hub_headers(token: str | None) -> dict[str, str]:
    """With no token given, that of HF_TOKEN or `hf auth login` is sent."""
    return build_hf_headers(token=token, library_name="paceline")


def _list_files(repo: str, token: str | None) -> tuple[str, dict[str, SourceFile]]:
    api = HfApi(endpoint=hub_endpoint(), token=token, library_name="paceline")
    try:
        commit = api.model_info(repo, timeout=_LISTING_TIMEOUT).sha or ""
        if not _HASH.fullmatch(commit):
            raise ValueError("it named no commit")
        # Mirrors leave the sizes and hashes out of the answer above.
        entries = list(api.list_repo_tree(repo, revision=commit, recursive=True))
    except HFValidationError as error:
        raise ModelNotFoundError(f"{repo} is not a file, a folder or a repository name.") from error
    except HfHubHTTPError as error:
        raise _refusal(repo, error.response.status_code) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise DownloadError(
            f"Cannot reach {hub_endpoint()} to look up {repo}: {describe(error)}."
        ) from error
    except (ValueError, LookupError, TypeError) as error:
        raise DownloadError(f"{hub_endpoint()} did not answer as a model hub does.") from error
    return commit, {
        entry.path: SourceFile(entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
        for entry in entries
        if isinstance(entry, RepoFile) and _stays_inside(entry.path)
    }


def _refusal(repo: str, status: int) -> ModelError:
    # The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return ModelNotFoundError(
            f"{repo} is not a file or folder here, nor a repository that the hub shows you "
            f"(HTTP {status}); check the spelling, or set HF_TOKEN if it is private."
        )
    return DownloadError(f"{hub_endpoint()} answered HTTP {status} when asked for {repo}.")


def _stays_inside(name: str) -> bool:
    paths = PurePosixPath(name), PureWindowsPath(name)
    return "\0" not in name and not any(path.anchor or ".." in path.parts for path in paths)
