"""What every part of `./dev` needs: the cache folder, subprocesses, file locks and uv."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
UV_VERSION = "0.14.0"


class SetupError(Exception):
    """A step of `./dev` failed. The message says what to do, and is shown without a traceback."""


def log(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def cache_folder() -> Path:
    """The same folder as `paceline.storage.cache_folder`, which cannot be imported yet."""
    if chosen := os.environ.get("PACELINE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "paceline"


def run(
    *command: str | Path, failure: str, cwd: Path = CHECKOUT, env: Mapping[str, str] | None = None
) -> None:
    """Run a program with the extra variables in `env`, and raise `SetupError(failure)` if it fails.

    Its output goes to stderr, since stdin and stdout belong to the command that the user asked for.
    """
    variables = {**os.environ, **(env or {})}
    if subprocess.call(command, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=2):
        raise SetupError(failure)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a file. The system releases it even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log(f"Waiting for another ./dev, which holds {path}.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def digest(value: object) -> str:
    """Hash a value's `repr`, to name what is built from it."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def unpack(archive: Path, folder: Path, is_wanted: Callable[[str], object] = bool) -> None:
    """Unpack the members of a tar archive whose names are wanted."""
    with tarfile.open(archive) as opened:
        opened.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        opened.extractall(folder, (member for member in opened if is_wanted(member.name)))


def is_missing_or_empty(path: Path) -> bool:
    return not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir()))


def build_once(name: str, build: Callable[[Path], Path]) -> Path:
    """Return the file or folder `name` in the cache folder, after building it if it is missing.

    `build` gets an empty scratch folder and returns its result, which is then moved into place. So
    an interrupted build leaves nothing behind, and concurrent checkouts share one build.
    """
    target = cache_folder() / name
    with locked(Path(f"{target}.lock")):
        if is_missing_or_empty(target):
            scratch = Path(f"{target}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                build(scratch).rename(target)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return target


def run_uv(*arguments: str | Path, failure: str, env: Mapping[str, str] | None = None) -> None:
    """Run uv, which is downloaded into the cache folder on first use."""
    uv = build_once(f"uv/{UV_VERSION}", _download_uv)
    run(uv, "--quiet", *arguments, failure=failure, env=env)


def _download_uv(scratch: Path) -> Path:
    run(
        *(sys.executable, "-m", "venv", scratch),
        failure="Python could not create a venv; on Debian or Ubuntu, install python3-venv.",
    )
    run(
        *(scratch / "bin/python", "-m", "pip", "install", "--quiet", f"uv=={UV_VERSION}"),
        env={"PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        failure="uv could not be downloaded; the reason is above.",
    )
    return scratch / "bin/uv"


def create_venv(folder: Path) -> Path:
    """Create a virtual environment with pip, unless a working one exists, and return its Python.

    The environment can be moved. If its Python was uninstalled, it is repaired and keeps its files.
    """
    python = folder / "bin/python"
    if not (python.exists() and python.with_name("pip").exists()):
        run_uv(
            *("venv", "--seed", "--relocatable", "--allow-existing"),
            *("--python", getattr(sys, "_base_executable", sys.executable), folder),
            failure=f"{folder} could not be created; the reason is above.",
        )
    return python
