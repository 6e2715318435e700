"""The router's handle on the process that serves one model."""

import asyncio
import logging
import math
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from paceline.concurrency import fulfil
from paceline.options.server import ServerOptions
from paceline.server.errors import HttpError
from paceline.server.router.catalog import ModelEntry
from paceline.server.router.worker import CheckFit, Load, Loaded, LogSettings, Stop, WorkerConfig
from paceline.server.tenant import SavedTenants

Result = TypeVar("Result")

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from paceline.server.router.worker import main; main()"
)
_MAX_SOCKET_FOLDER_LENGTH = 60  # A socket's whole path may have only about a hundred bytes.


class ModelProcess:
    """A child process that loads and serves one model. `on_exit` is called on another thread."""

    def __init__(
        self,
        entry: ModelEntry,
        options: ServerOptions,
        keys: list[str],
        on_exit: Callable[["ModelProcess"], object],
    ) -> None:
        self.entry = entry
        self.loaded: Loaded | None = None
        self.num_requests = 0
        """The requests that use the process, or wait for it to load."""
        self.last_used = time.monotonic()
        self.is_retired = False
        """Whether it takes no new requests, and stops once it is idle."""
        self.is_stopping = False
        options = ServerOptions.parse(options.given() | dict(entry.preset.server))
        idle_seconds = options.sleep_idle_seconds
        self.keep_alive_seconds = idle_seconds if idle_seconds > 0 else math.inf

        is_short = len(tempfile.gettempdir()) <= _MAX_SOCKET_FOLDER_LENGTH
        folder = tempfile.mkdtemp(prefix="paceline-", dir=None if is_short else "/tmp")
        self.socket_path = f"{folder}/model.sock"  # Only this user can enter the folder.
        self._config: WorkerConfig | None = WorkerConfig(
            entry.load.model_copy(update={"offline": True}),
            entry.preset.defaults,
            _options_behind_router(options, self.socket_path),
            keys,
            _current_log_settings(),
        )
        self._pipe_lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the router, which lets requests finish.
        )
        threading.Thread(target=self._wait_for_exit, args=[on_exit], daemon=True).start()

    @property
    def exit_code(self) -> int | None:
        """None while the process runs, and minus the signal's number if one ended it."""
        return self._process.returncode

    @property
    def resident_bytes(self) -> int:
        try:
            return int(psutil.Process(self._process.pid).memory_info().rss)
        except psutil.Error:
            return 0

    @property
    def untouched_bytes(self) -> int:
        """The memory that the process will still take as its KV cache fills."""
        return max(0, self.loaded.full_bytes - self.resident_bytes) if self.loaded else 0

    @property
    def seconds_until_unload(self) -> float:
        idle = 0 if self.num_requests else time.monotonic() - self.last_used
        return self.keep_alive_seconds - idle

    async def fits(self, reserved_bytes: int) -> bool:
        answer = await _on_own_thread(lambda: self._ask(CheckFit(reserved_bytes)))
        if not isinstance(answer, bool):
            raise HttpError(500, answer)
        return answer

    async def load(self, reserved_bytes: int, tenants: SavedTenants) -> None:
        answer = await _on_own_thread(lambda: self._ask(Load(reserved_bytes, tenants)))
        if not isinstance(answer, Loaded):
            raise HttpError(500, answer)
        if self.exit_code is not None:  # `on_exit` has been called for a process that was loading
            raise self.died()
        self.loaded = answer

    async def stop(self) -> SavedTenants:
        return await _on_own_thread(self.stop_and_wait)

    def stop_and_wait(self) -> SavedTenants:
        """End the process, after it has saved its conversations or run out of time to."""
        self.is_stopping = True
        tenants: SavedTenants = {}
        if self.loaded:
            timer = threading.Timer(self.entry.preset.stop_timeout, self._process.kill)
            timer.start()
            with suppress(HttpError):
                tenants = self._ask(Stop())
            timer.cancel()
        self._process.kill()
        self._process.wait()
        shutil.rmtree(Path(self.socket_path).parent, ignore_errors=True)
        return tenants

    def died(self) -> HttpError:
        return HttpError(
            503, f"The process of {self.entry.name} has ended; the next request starts it again."
        )

    def _ask(self, message: object) -> Any:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        with self._pipe_lock:
            try:
                for each in (self._config, message) if self._config else (message,):
                    pickle.dump(each, stdin)
                self._config = None
                stdin.flush()
                return pickle.load(stdout)
            except (OSError, EOFError, ValueError, pickle.UnpicklingError):
                raise self.died() from None

    def _wait_for_exit(self, on_exit: Callable[["ModelProcess"], object]) -> None:
        self._process.wait()
        shutil.rmtree(Path(self.socket_path).parent, ignore_errors=True)
        with self._pipe_lock:
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                with suppress(OSError):
                    pipe.close()
        on_exit(self)


def _options_behind_router(options: ServerOptions, socket_path: str) -> ServerOptions:
    """Leave the sockets, TLS, the page and the unloading of idle models to the router."""
    changes = {"host": (socket_path,), "ssl_key_file": None, "ssl_cert_file": None, "ui": False}
    return options.model_copy(update=changes | {"cors_origins": (), "sleep_idle_seconds": -1})


def _current_log_settings() -> LogSettings:
    levels = {name: logging.getLogger(name).level for name in ("paceline", "paceline.llama")}
    handlers = logging.getLogger("paceline").handlers
    files = [each.baseFilename for each in handlers if isinstance(each, logging.FileHandler)]
    return LogSettings(levels, files)


def _on_own_thread(work: Callable[[], Result]) -> "asyncio.Future[Result]":
    """Run a long wait on a new thread, where it cannot hold up the short jobs in asyncio's pool."""
    future = Future[Result]()
    threading.Thread(target=fulfil, args=[future, work], daemon=True).start()
    return asyncio.wrap_future(future)
