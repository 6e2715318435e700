"""Running libllama's quantizer in a child process.

The call takes minutes and cannot be cancelled. In a child, Ctrl-C ends it at once, and a failed
assertion in ggml cannot take the caller along.
"""

import os
import subprocess
import sys
from pathlib import Path

from paceline.errors import ModelError, PacelineError, ResourceError
from paceline.models.progress import byte_progress
from paceline.native.quantize import quantize

_EXIT_REFUSED, _EXIT_NO_SPACE = 3, 4
_POLL_SECONDS = 0.2
_CHILD = f"import sys, {__name__} as quantizer; sys.exit(quantizer.main(*sys.argv[1:]))"


def quantize_in_subprocess(source: Path, type_name: str, *, progress: bool) -> Path:
    """Quantize `source` to a new file beside it."""
    # If we are killed, the child writes on; a name of its own keeps it out of the next run's file.
    target = source.with_name(f"{type_name}-{os.urandom(4).hex()}.gguf")
    target.touch()
    with (
        byte_progress(f"Quantizing to {type_name}", None, shown=progress) as report,
        subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, source, target, type_name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
        ) as child,
    ):
        try:
            while (message := _message_of(child)) is None:
                report(target.stat().st_size)
        finally:
            child.kill()
            child.wait()
        report(target.stat().st_size)
    if child.returncode == 0:
        return target
    if child.returncode == _EXIT_NO_SPACE:
        raise ResourceError(f"The disk is too full to quantize to {type_name} in {source.parent}.")
    if child.returncode == _EXIT_REFUSED:
        raise ModelError(message)
    raise ModelError(f"The quantizer ended with status {child.returncode} making {type_name}.")


def _message_of(child: subprocess.Popen[str]) -> str | None:
    """What the child printed, or None if it is still running."""
    try:
        return child.communicate(timeout=_POLL_SECONDS)[0].strip()
    except subprocess.TimeoutExpired:
        return None


def main(source: str, target: str, type_name: str) -> int:
    try:
        quantize(Path(source), Path(target), type_name)
    except PacelineError as error:
        print(error)
        return _EXIT_NO_SPACE if isinstance(error, ResourceError) else _EXIT_REFUSED
    return 0
