"""Find SIMDe's headers, with which the tests run instruction sets that this CPU lacks."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from scripts.host import SetupError, cache_folder, locked, run, say

VARIABLE = "SIMDE_INCLUDE_DIR"
SYSTEM_HEADERS = Path("/usr/include/simde")


def simde_variables() -> dict[str, str]:
    """What the tests' environment needs in order to find the headers, fetched now if need be."""
    if os.environ.get(VARIABLE) or SYSTEM_HEADERS.is_dir():
        return {}
    include = cache_folder() / "include"
    with locked(include / "simde.lock"):
        if not (include / "simde").is_dir():
            try:
                _fetch_debian_package(include)
            except SetupError as error:
                say(
                    f"{error} One test will fail until you install SIMDe (libsimde-dev, "
                    f"simde-devel or `brew install simde`) and, unless it lands in "
                    f"{SYSTEM_HEADERS}, set {VARIABLE} to the folder that holds simde/."
                )
                return {}
    return {VARIABLE: str(include)}


def _fetch_debian_package(include: Path) -> None:
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        raise SetupError("SIMDe's headers are missing.")
    say(f"Fetching SIMDe's headers into {include}.")
    failure = "SIMDe's headers could not be fetched."
    with tempfile.TemporaryDirectory(dir=include) as name:
        scratch = Path(name)
        # With package lists of its own, apt needs no root.
        (scratch / "lists/partial").mkdir(parents=True)
        apt = ("apt-get", "-qq", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}")
        with suppress(SetupError):  # One broken repository fails the update, but not the rest.
            run(*apt, "update", cwd=scratch, failure=failure)
        run(*apt, "download", "libsimde-dev", cwd=scratch, failure=failure)
        run("dpkg", "-x", *scratch.glob("*.deb"), scratch / "files", failure=failure)
        (scratch / "files/usr/include/simde").rename(include / "simde")
