"""Download a command's model while `./dev` compiles.

The download runs in .venv, as `python -m scripts.prefetch MODEL`, where libllama is still missing.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from scripts.host import CHECKOUT, log

_COMMANDS = ("run", "serve", "pull", "embed", "rerank", "bench", "fit")
# Flags and variables that change what is downloaded, or forbid it.
_DOWNLOAD_OPTIONS = re.compile(r"-hf|--hf-|--offline|--help|-h$|LLAMA_ARG_(HF_|OFFLINE)")


def model_to_prefetch(command: Sequence[str]) -> str | None:
    """Return the model of a plain command such as `run owner/repo ...`, unless it is a path."""
    if len(command) < 2 or command[0] not in _COMMANDS:
        return None
    if any(map(_DOWNLOAD_OPTIONS.match, [*command, *os.environ])):
        return None
    name = command[1]
    is_repository = re.fullmatch(r"(hf\.co/)?\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", name)
    is_path = name.lower().endswith(".gguf") or Path(name.partition(":")[0]).exists()
    return name if is_repository and not is_path else None


@contextmanager
def prefetching(python: Path, command: Sequence[str]) -> Iterator[None]:
    """Download during the block. The command itself resumes what is left, and reports errors."""
    if not (name := model_to_prefetch(command)):
        yield
        return
    log(f"Downloading {name} meanwhile.")
    with subprocess.Popen(
        [python, "-m", "scripts.prefetch", name],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(CHECKOUT / "src"), str(CHECKOUT)])},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as download:
        try:
            yield
        finally:
            download.terminate()


if __name__ == "__main__":
    from paceline.hub.originals import download_without_converting

    download_without_converting(sys.argv[1])
