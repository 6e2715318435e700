"""The source of the pinned llama.cpp: its server, its chat templates and its list of flags."""

import sys
import tarfile
import tempfile
from pathlib import Path

from scripts.host import cache_folder, locked, run, say
from scripts.llama_wheel import PACKAGE, Recipe


def llama_source() -> Path:
    """The folder, downloaded now unless it is cached."""
    version = Recipe.for_backend("cpu").version
    source = cache_folder() / "llama.cpp" / version
    with locked(source.with_name(f"{version}.lock")):
        if source.exists():
            return source
        say(f"Downloading the source of {PACKAGE} {version}.")
        with tempfile.TemporaryDirectory(dir=source.parent) as name:
            scratch = Path(name)
            run(
                *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", name),
                *("--no-binary", PACKAGE, f"{PACKAGE}=={version}"),
                failure=f"The source of {PACKAGE} could not be downloaded.",
            )
            with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
                archive.extractall(scratch / "unpacked", filter="data")
            return next(scratch.glob("unpacked/*/vendor/llama.cpp")).rename(source)
