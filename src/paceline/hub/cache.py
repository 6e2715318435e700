"""Reading and writing the standard Hugging Face cache, shared with huggingface_hub and llama.cpp.

models--<owner>--<repo>/
    blobs/<hash>                   the contents of files
    snapshots/<commit>/<path>      links to blobs, for the files that have been downloaded
    refs/main                      the newest commit seen

The layout is read directly and not with `huggingface_hub.scan_cache_dir`. That function imports an
HTTP client, which would slow every start, and it drops a whole repository if one blob was deleted.

A snapshot does not show which other files its repository offers, so the hub's file listing for each
commit is stored too, under `listings/` in Paceline's own cache. A mark there says which blobs
Paceline downloaded, and so may delete.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import ModelError
from paceline.hub.file_names import classify_local_files
from paceline.model_files import ModelSource, SourceFile, scan_files
from paceline.storage import cache_folder, read_cached_json, remove_abandoned, write_cache_file

# These three are judgements, not measurements.
_MAX_SUBFOLDER_DEPTH = 8  # how deep a snapshot without a stored listing is scanned
_BACKOFF_SECONDS = 3600  # how long optional requests are skipped after one has failed
_STALE_DOWNLOAD_SECONDS = 24 * 3600  # how long a partial download of an outdated file is kept


def _cache_root() -> Path:
    for variable in ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        if chosen := os.environ.get(variable):
            return _expand(chosen)
    if home := os.environ.get("HF_HOME"):
        return _expand(home) / "hub"
    return _expand(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface" / "hub"


def _expand(path: str) -> Path:
    return Path(os.path.expandvars(path)).expanduser()


@dataclass(frozen=True)
class RepoSnapshot(ModelSource):
    """One commit of a hub repository in the local cache. It cannot download missing files."""

    has_listing: bool
    """Whether `files` names every file of the commit, and not only the downloaded ones."""

    def downloaded_only(self) -> ModelSource:
        """Return this snapshot without the files that have not been downloaded."""
        here = {name: file for name, file in self.files.items() if self.has_local([name])}
        return ModelSource(self.name, self.folder, here)


class RepoCache:
    """One repository's folder in the Hugging Face cache, and the stored lists of its hub files."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        name = "models--" + repo.replace("/", "--")
        self._folder = _cache_root() / name
        self._locks = _cache_root() / ".locks" / name
        self._listings = cache_folder() / "listings" / name
        self._download_marks = self._listings / "downloaded"
        self._last_failure = self._listings / "last-failure"

    def snapshot_folder(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def blob(self, file: SourceFile) -> Path:
        return self._folder / "blobs" / file.version

    def lock_file(self, file: SourceFile) -> Path:
        return self._locks / f"{file.version}.lock"

    def snapshots(self) -> Iterator[RepoSnapshot]:
        """Yield the cached commits of the main branch, newest first."""
        commits = dict.fromkeys([*self._main_commit(), *self._listed_commits()])
        return filter(None, map(self._read_snapshot, commits))

    def latest_listing(self) -> RepoSnapshot | None:
        """Return the snapshot whose file list was fetched from the hub most recently, if any."""
        snapshots = filter(None, map(self._read_snapshot, self._listed_commits()))
        return next((snapshot for snapshot in snapshots if snapshot.has_listing), None)

    def store_listing(self, commit: str, files: Mapping[str, SourceFile]) -> None:
        write_cache_file(self._listings / f"{commit}.json", json.dumps(files))
        self._last_failure.unlink(missing_ok=True)

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Record the time if a hub request in the block fails, for the method `failed_recently`."""
        try:
            yield
        except ModelError:
            with suppress(OSError):  # the cache may be read-only
                self._listings.mkdir(parents=True, exist_ok=True)
                self._last_failure.touch()
            raise

    def failed_recently(self) -> bool:
        marker = self._last_failure
        return marker.exists() and time.time() - marker.stat().st_mtime < _BACKOFF_SECONDS

    def remove_stale_downloads(self, files: Mapping[str, SourceFile]) -> None:
        """Delete old partial downloads of files that are not in `files`, the newest commit's list.

        A blob that none of our listings names is kept: it belongs to another tool, perhaps one that
        is downloading another branch.
        """
        listings = (snapshot for snapshot in self.snapshots() if snapshot.has_listing)
        stale = {file.version for listing in listings for file in listing.files.values()}
        stale -= {file.version for file in files.values()}
        partials = (self._folder / "blobs").glob("*.incomplete")
        remove_abandoned((path for path in partials if path.stem in stale), _STALE_DOWNLOAD_SECONDS)

    def set_main(self, commit: str) -> None:
        """Point `refs/main` at a commit, provided that some file of it has been downloaded."""
        if self._main_commit() != [commit] and self.snapshot_folder(commit).is_dir():
            write_cache_file(self._folder / "refs" / "main", commit)

    def link(self, file: SourceFile, path: Path) -> None:
        """Make `path`, in a snapshot folder, a symbolic link to a downloaded blob."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a link whose blob was deleted
        try:
            path.symlink_to(os.path.relpath(self.blob(file), path.parent))
        except OSError:
            # Without symbolic links, the standard cache keeps the file itself in the snapshot.
            self.blob(file).replace(path)

    def record_download(self, file: SourceFile) -> None:
        write_cache_file(self._download_marks / file.version, str(_identify(self.blob(file))))

    def downloaded_blobs(self) -> set[Path]:
        """Return the blobs that Paceline downloaded, unless another program has since done so."""
        blobs = {
            mark: self._folder / "blobs" / mark.name for mark in self._download_marks.glob("*")
        }
        return {
            blob.resolve()
            for mark, blob in blobs.items()
            if blob.is_file() and mark.read_text() == str(_identify(blob))
        }

    def delete_blobs(self, blobs: set[Path]) -> dict[Path, int]:
        """Delete blobs and the snapshots' links to them, and return the size of each."""
        sizes = {blob: blob.stat().st_size for blob in blobs}
        for link in list(self._folder.glob("snapshots/**/*")):
            if link.is_symlink() and link.resolve() in blobs:
                link.unlink()
        for blob in blobs:
            blob.unlink()
            (self._download_marks / blob.name).unlink()
        return sizes

    def _listed_commits(self) -> list[str]:
        listings = sorted(self._listings.glob("*.json"), key=lambda path: -path.stat().st_mtime_ns)
        return [path.stem for path in listings]

    def _read_snapshot(self, commit: str) -> RepoSnapshot | None:
        folder = self.snapshot_folder(commit)
        if listing := read_cached_json(self._listings / f"{commit}.json"):
            files = {name: SourceFile(*file) for name, file in listing.items()}
            return RepoSnapshot(self.repo, folder, files, has_listing=True)
        if not folder.is_dir():
            return None
        files = classify_local_files(scan_files(folder, depth=_MAX_SUBFOLDER_DEPTH), folder)
        return RepoSnapshot(self.repo, folder, files, has_listing=False)

    def _main_commit(self) -> list[str]:
        """Return the commit in `refs/main` as a list of one, or an empty list."""
        ref = self._folder / "refs" / "main"
        return ref.read_text().split()[:1] if ref.is_file() else []


def _identify(blob: Path) -> int:
    """Return what tells one download of a blob from another."""
    return blob.stat().st_mtime_ns


def cached_repos() -> list[RepoCache]:
    names = (folder.name.removeprefix("models--") for folder in _cache_root().glob("models--*"))
    return [RepoCache(name.replace("--", "/")) for name in names]
