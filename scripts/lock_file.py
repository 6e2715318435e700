"""requirements.lock: the version of every package that `./dev` installs, for any platform.

It is applied as a constraints file, so pyproject.toml still decides which packages are installed.
Unlike uv.lock, it names no index, and so works with any mirror.
"""

import hashlib
import sys
import tomllib
from typing import Any

from scripts.host import CHECKOUT, SetupError, run_uv

LOCK_FILE = CHECKOUT / "requirements.lock"
PYPROJECT = CHECKOUT / "pyproject.toml"


def pinned_version(package: str) -> str:
    """The version of a package that pyproject.toml pins with `==`."""
    prefix = f"{package}=="
    return next(pin.removeprefix(prefix) for pin in _requirements() if pin.startswith(prefix))


def runtime_requirements() -> list[str]:
    return _project()["dependencies"]


def update_lock_file(uv_arguments: list[str]) -> None:
    """Resolve pyproject.toml again. Locked versions stay unless they are ruled out or upgraded."""
    oldest_python = _project()["requires-python"].removeprefix(">=")
    run_uv(
        *("pip", "compile", PYPROJECT.name, "--all-extras", "--universal", "--no-header"),
        *("--python", sys.executable, "--python-version", oldest_python, "--no-annotate"),
        *("--output-file", LOCK_FILE, *uv_arguments),
        failure="The dependencies could not be resolved; the reason is above.",
    )
    LOCK_FILE.write_text(_header() + LOCK_FILE.read_text())


def check_lock_file() -> None:
    """Raise if pyproject.toml's requirements have changed since the lock file was written."""
    if not LOCK_FILE.read_text().startswith(_header()):
        raise SetupError(f"{LOCK_FILE.name} does not match pyproject.toml; run `./dev lock`.")


def _header() -> str:
    inputs = [_project()["requires-python"], *sorted(_requirements())]
    digest = hashlib.sha256("\n".join(inputs).encode()).hexdigest()[:16]
    return f"# Written by `./dev lock` from pyproject.toml's requirements, with digest {digest}.\n"


def _requirements() -> list[str]:
    extras = _project()["optional-dependencies"].values()
    return runtime_requirements() + [requirement for extra in extras for requirement in extra]


def _project() -> dict[str, Any]:
    return tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
