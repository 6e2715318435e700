"""Writing to the caches: locks, atomic files, and a full disk."""

import errno
import glob
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from paceline.errors import ModelError, ResourceError

_NO_SPACE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_ABANDONED_SECONDS = 24 * 3600


def format_size(size: float) -> str:
    """A number of bytes in decimal units, as the hub shows them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Fail now rather than after minutes of work. `purpose` completes "no room to ..."."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise ResourceError(
            f"The disk is too full to {purpose}: {folder} needs {format_size(size)} "
            f"and has {format_size(free)} free."
        )


@contextmanager
def explain_os_errors(purpose: str) -> Iterator[None]:
    """Turn the file system's errors into ours. `purpose` completes "cannot ..."."""
    try:
        yield
    except OSError as error:
        cause = f"{error.strerror or error}" + (f" ({error.filename})" if error.filename else "")
        if error.errno in _NO_SPACE:
            raise ResourceError(f"The disk is too full to {purpose}: {cause}.") from error
        raise ModelError(f"Cannot {purpose}: {cause}.") from error


@contextmanager
def locked(lock_file: Path) -> Iterator[None]:
    """Exclude other processes and threads. The lock ends with its holder, even if killed."""
    from filelock import FileLock

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_file):
        yield


def publish(finished: Path, target: Path) -> None:
    """Move a file into place, so that not even a power cut leaves `target` half written."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(target)


def remove_abandoned(partial_files: Iterable[Path]) -> None:
    """Delete those that a killed process left. A recent one may still have its writer."""
    for path in partial_files:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def write_atomically(target: Path, text: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(target.parent.glob(f".{glob.escape(target.name)}.*"))
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(text, encoding="utf-8")
        publish(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object that we cached earlier; empty if it is gone or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
