"""The main program of a model's process, which serves that model on a private socket.

The router writes pickled messages to its standard input, and reads an answer to each from its
standard output. The first message is a `WorkerConfig`. The process ends when its input does, so it
cannot outlive the router.
"""

import logging
import os
import pickle
import shutil
import signal
import threading
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO, NamedTuple

import psutil

from paceline.api.fit import fit
from paceline.errors import PacelineError
from paceline.native.host import reserve_memory, untouched_bytes
from paceline.options import LoadOptions, RequestOptions
from paceline.options.server import ServerOptions
from paceline.runtime.factory import open_runtime
from paceline.runtime.info import ModelInfo
from paceline.server.app import create_app
from paceline.server.listening import Server
from paceline.server.service import Service
from paceline.server.tenant import SavedTenants, restore_tenants, save_tenants

_POLL_SECONDS = 0.2  # Python runs a signal's handler only once the main thread wakes


class LogSettings(NamedTuple):
    """The router's log, as its models' processes should write it too."""

    levels: dict[str, int]
    """The level of each logger, by its name."""
    files: list[str]


class WorkerConfig(NamedTuple):
    load: LoadOptions
    defaults: RequestOptions
    server: ServerOptions
    """Its only host is the private socket, in a folder of its own."""
    keys: list[str]
    log: LogSettings


class CheckFit(NamedTuple):
    """Asks whether the model fits without a smaller context, slower kernels or fewer GPU layers.

    The answer is a bool, or the message of an error that the load would have too.
    """

    reserved_bytes: int


class Load(NamedTuple):
    """Asks to load and serve the model. The answer is `Loaded`, or the error's message."""

    reserved_bytes: int
    """The free memory that other processes' KV caches will take as they fill."""
    tenants: SavedTenants


class Loaded(NamedTuple):
    info: ModelInfo
    full_bytes: int
    """The memory that the process will take once its KV cache is full."""


class Stop(NamedTuple):
    """Asks to save the conversations and exit. The answer is the `SavedTenants`."""


def main() -> None:
    # A file object of its own, since Python aborts if a daemon thread holds sys.stdin at exit.
    pipe = os.fdopen(os.dup(0), "rb")
    config: WorkerConfig = pickle.load(pipe)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not end up among the answers
    _start_logging(config.log, config.load.alias[0])
    messages: SimpleQueue[object] = SimpleQueue()
    folder = Path(config.server.host[0]).parent
    threading.Thread(target=_read_messages, args=[pipe, messages, folder], daemon=True).start()

    def answer(value: object) -> None:
        pickle.dump(value, answers)
        answers.flush()

    while isinstance(message := messages.get(), CheckFit):
        reserve_memory(message.reserved_bytes)
        answer(_fits_in_full(config.load))
    if not isinstance(message, Load):
        return
    reserve_memory(message.reserved_bytes)
    service = Service(config.server, lambda: open_runtime(config.load, config.defaults))
    app = create_app(service, config.keys)
    restore_tenants(app, message.tenants)
    try:
        service.load()
        server = Server(service, app)
    except PacelineError as error:
        answer(str(error))
        return
    reserve_memory(0)
    with closing(server):
        # A service manager sends SIGTERM to the router and its children alike.
        signal.signal(signal.SIGTERM, lambda *_: messages.put(None))
        resident = psutil.Process().memory_info().rss
        answer(Loaded(service.description.info, resident + untouched_bytes()))
        if not (is_asked := isinstance(_wait_for(messages), Stop)):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            server.drain(lambda: not messages.empty())
    if is_asked or not messages.empty():  # Otherwise nothing would read the pipe.
        answer(save_tenants(app))


def _read_messages(pipe: BinaryIO, messages: SimpleQueue[object], socket_folder: Path) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    shutil.rmtree(socket_folder, ignore_errors=True)
    os._exit(1)


def _wait_for(messages: SimpleQueue[object]) -> object:
    while True:
        with suppress(Empty):
            return messages.get(timeout=_POLL_SECONDS)


def _fits_in_full(options: LoadOptions) -> bool | str:
    keywords: dict[str, Any] = options.given() | {"fit": "off"}
    try:
        estimate = fit(**keywords)
    except PacelineError as error:
        return str(error)
    return estimate.fits and not estimate.advice


def _start_logging(settings: LogSettings, model: str) -> None:
    prefix = f"[{model}] ".replace("%", "%%")
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    handlers[0].setFormatter(logging.Formatter(f"{prefix}%(message)s"))
    for path in settings.files:
        handlers.append(logging.FileHandler(path, encoding="utf-8"))
        handlers[-1].setFormatter(
            logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s")
        )
    logging.getLogger("paceline").handlers = handlers
    for name, level in settings.levels.items():
        logging.getLogger(name).setLevel(level)
