"""Running libllama's quantizer in a child process.

The call takes minutes and cannot be cancelled. In a child, Ctrl-C ends it at once, and a failed
assertion in ggml cannot take the caller along.
"""

import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from paceline.errors import ModelError, PacelineError
from paceline.models.progress import byte_progress
from paceline.native.quantize import Importance, Plan, plan, quantize
from paceline.options.quantize import QuantizeOptions

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.2
_CHILD = f"import {__name__} as quantizer; quantizer.main()"
_SOURCE_LINE = re.compile(r"^\S+\.(?:c|cpp|h):\d+: ")


def plan_in_subprocess(
    source: Path, type_name: str, options: QuantizeOptions, importance: Importance | None
) -> Plan:
    return _call_in_child(partial(plan, source, type_name, options, importance), lambda: None)


def quantize_in_subprocess(
    source: Path,
    target: Path,
    type_name: str,
    options: QuantizeOptions | None = None,
    importance: Importance | None = None,
    *,
    size: int | None = None,
    progress: bool,
) -> None:
    """As `quantize`. `size` is that of the result, if it is known."""
    with byte_progress(f"Quantizing to {type_name}", size, shown=progress) as report:

        def report_size() -> None:
            files = (file for file in target.parent.iterdir() if file.name.startswith(target.stem))
            written = sum(file.stat().st_size for file in files)
            report(min(written, size or written))

        task = partial(quantize, source, target, type_name, options, importance)
        _call_in_child(task, report_size)
        report_size()


def _call_in_child(task: Callable[[], _Result], meanwhile: Callable[[], None]) -> _Result:
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD, str(os.getpid())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GGML_NO_BACKTRACE": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        try:
            assert child.stdin
            # Not through `communicate`, which stops sending once it has timed out.
            with suppress(BrokenPipeError):
                pickle.dump(task, child.stdin)
            while (streams := _streams_of(child)) is None:
                meanwhile()
        finally:
            child.kill()
            child.wait()
    if child.returncode:
        lines = streams[1].decode(errors="replace").strip().splitlines()
        reason = _SOURCE_LINE.sub("", lines[-1]) if lines else f"status {child.returncode}"
        raise ModelError(f"libllama's quantizer crashed ({reason.removesuffix('.')}).")
    outcome: _Result | PacelineError = pickle.loads(streams[0])
    if isinstance(outcome, PacelineError):
        raise outcome
    return outcome


def _streams_of(child: subprocess.Popen[bytes]) -> tuple[bytes, bytes] | None:
    """The child's stdout and stderr, or None if it is still running."""
    try:
        return child.communicate(timeout=_POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return None


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    try:
        outcome = pickle.load(sys.stdin.buffer)()
    except PacelineError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
