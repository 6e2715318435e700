"""The conversations of one model in a `prompt_cache_dir`, which processes may share."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from paceline.caching.conversation import Conversation, Saved
from paceline.caching.file import Filed, read_file, read_outline, write_file
from paceline.caching.folder import SUFFIX, delete, own_files, remove_abandoned
from paceline.caching.origin import Origin
from paceline.errors import CacheError, PacelineError

logger = logging.getLogger(__name__)

_MOST_FILES = 1024  # every new request looks at all of them


class DiskTier:
    """It belongs to the compute thread, and writes on another, one file at a time."""

    def __init__(self, folder: Path, limit_mib: int, origin: Origin) -> None:
        self._folder = folder.expanduser().absolute()
        self._limit = math.inf if limit_mib < 0 else limit_mib << 20
        self._origin = origin
        self._prefix = origin.fingerprint
        # By path: the file's version, and what it holds unless it was refused.
        self._index: dict[Path, tuple[tuple[int, int], Filed | None]] = {}
        self._writer: threading.Thread | None = None
        self._being_written: Saved | None = None
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._prune()
        except OSError as error:
            raise CacheError(f"Cannot keep conversations in {folder}: {error.strerror}.") from error

    def conversations(self) -> list[Conversation]:
        unwritten = self._being_written
        return [*([unwritten] if unwritten else []), *self._filed()]

    def read(self, filed: Filed) -> Saved | None:
        """None, with a warning, for a file that turns out to be damaged. None too for one that
        somebody has replaced since it was listed."""
        try:
            saved = read_file(filed.path, self._origin)
        except CacheError as error:
            self._refuse(filed.path, error)
            return None
        is_alike = (saved.moved_from, saved.adapters) == (filed.moved_from, filed.adapters)
        if not is_alike or not np.array_equal(saved.tokens, filed.tokens):
            return None
        with contextlib.suppress(OSError):
            os.utime(filed.path)
        return saved

    def write(self, saved: Saved) -> None:
        self.wait()
        self._write(saved, self._superseded_by(saved))

    def write_soon(self, saved: Saved) -> None:
        """A failure is only logged. It waits for the write before, which bounds the memory held."""

        def write(superseded: list[Path]) -> None:
            try:
                self._write(saved, superseded)
            except (PacelineError, OSError) as error:
                logger.warning("%s", error)
            self._being_written = None

        self.wait()
        self._being_written = saved
        writer = threading.Thread(target=write, args=[self._superseded_by(saved)])
        try:
            writer.start()
            self._writer = writer
        except RuntimeError:  # Python is exiting
            writer.run()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def remove(self, is_unwanted: Callable[[Conversation], bool]) -> int:
        self.wait()
        unwanted = list(filter(is_unwanted, self._filed()))
        for filed in unwanted:
            delete(filed.path)
        return len(unwanted)

    def _superseded_by(self, saved: Saved) -> list[Path]:
        return [filed.path for filed in self._filed() if saved.supersedes(filed)]

    def _write(self, saved: Saved, superseded: list[Path]) -> None:
        if saved.bytes > self._limit:
            raise CacheError(
                f"A conversation of {saved.bytes / 2**20:,.0f} MiB is not saved, as it is larger "
                "than prompt_cache_size."
            )
        # Only a digest of a key is in the name, so no key can lead out of the folder.
        content = saved.tokens.tobytes() + "".join(saved.adapters).encode()
        name = b"key " + saved.key.encode() if saved.key else content
        path = self._folder / f"{self._prefix}-{xxhash.xxh3_128_hexdigest(name)}{SUFFIX}"
        with contextlib.suppress(OSError):  # somebody may have cleared it that way
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        write_file(path, saved, self._origin)
        for older in set(superseded) - {path}:
            delete(older)
        self._prune()

    def _prune(self) -> None:
        remove_abandoned(self._folder)
        total = 0
        for count, (path, stat) in enumerate(own_files(self._folder).items()):
            if total + stat.st_size > self._limit or count >= _MOST_FILES:
                delete(path)
            else:
                total += stat.st_size

    def _filed(self) -> list[Filed]:
        try:
            files = own_files(self._folder)
        except OSError:
            return []
        self._index = {path: entry for path, entry in self._index.items() if path in files}
        for path, stat in files.items():
            version = stat.st_mtime_ns, stat.st_size
            is_known = path in self._index and self._index[path][0] == version
            if path.name.startswith(self._prefix) and not is_known:
                self._index[path] = version, None
                try:
                    self._index[path] = version, read_outline(path, self._origin)
                except CacheError as error:
                    self._refuse(path, error)
        return [filed for _, filed in self._index.values() if filed]

    def _refuse(self, path: Path, error: CacheError) -> None:
        if not isinstance(error.__cause__, FileNotFoundError):
            logger.warning("%s", error)
        if path in self._index:
            self._index[path] = self._index[path][0], None
