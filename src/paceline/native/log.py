"""Capturing libllama's log, which is the only place where a failed call gives its reason."""

import logging
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from paceline.native.bindings import llama

logger = logging.getLogger("paceline.llama")

_GGML_WARNING, _GGML_ERROR = 3, 4
# Each level is lowered, since libllama logs a lot and its errors reach the user as exceptions.
_LEVELS = {_GGML_WARNING: logging.INFO, _GGML_ERROR: logging.INFO}
_STOP_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
_FUNCTION_PREFIX = re.compile(r"^(\w+: )?(error loading model[\w ]*: )?")


class CapturedLog:
    """A context manager that collects what libllama logs on the current thread.

    Use it directly on the compute thread. Where the main thread may be the caller, use
    `capture_log`.
    """

    def __init__(self) -> None:
        self.errors: list[str] = []
        self.notes: list[str] = []

    def __enter__(self) -> "CapturedLog":
        self._outer, _thread.captured = _thread.captured, self
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.captured = self._outer

    @property
    def reason(self) -> str:
        """The first logged error, which is the cause of a failure. Later ones only repeat it."""
        if not self.errors:
            return "libllama gave no reason"
        return _FUNCTION_PREFIX.sub("", " ".join(self.errors[0].split())).rstrip(".")


class _ThreadState(threading.local):
    captured: CapturedLog | None = None


_thread = _ThreadState()


@contextmanager
def capture_log() -> Iterator[CapturedLog]:
    """Collect libllama's log during a call, and defer Ctrl-C and SIGTERM until it returns."""
    with CapturedLog() as captured, _defer_stop_signals():
        yield captured


@contextmanager
def _defer_stop_signals() -> Iterator[None]:
    """Delay the handlers of Ctrl-C and SIGTERM until the end of the block.

    Python would run them inside the log callback, where ctypes prints and drops what they raise.
    """
    is_main = threading.current_thread() is threading.main_thread()
    current = {number: signal.getsignal(number) for number in _STOP_SIGNALS if is_main}
    handlers = {number: handler for number, handler in current.items() if callable(handler)}
    deferred: list[tuple[int, FrameType | None]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda *arguments: deferred.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in deferred:
            handlers[number](number, frame)


def _on_log_message(level: int, raw: bytes, _user_data: object) -> None:
    text = raw.decode(errors="replace").strip()
    if not text.strip("."):
        return
    if captured := _thread.captured:
        (captured.errors if level == _GGML_ERROR else captured.notes).append(text)
    logger.log(_LEVELS.get(level, logging.DEBUG), "%s", text)


_callback = llama.llama_log_callback(_on_log_message)


def install_log(set_log: Callable[..., None] = llama.llama_log_set) -> None:
    """Send a native library's log to Python's logging, through its callback setter `set_log`."""
    set_log(_callback, None)
