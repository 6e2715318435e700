"""The process in which grammars are translated, compiled and matched.

llguidance cannot be interrupted, recurses as deep as its input, and has loops that none of its
limits cover. In a process of its own, the operating system bounds all of that. A worker imports
only the modules that its calls come from, so those must not import numpy or libllama.
"""

import contextlib
import os
import resource
import signal
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, Literal, NamedTuple, NoReturn

MEMORY_GIB = 2
_STACK_BYTES = 64 << 20  # enough for a chain of some thousands of definitions

_connection: Connection


class GrammarError(Exception):
    """A grammar is faulty or too complex. The message is a reason, to be put into a sentence."""


class Message(NamedTuple):
    kind: Literal["result", "error", "question"]
    value: Any
    seconds: float = 0.0
    """The processor time that the call took."""


def serve(handle: int) -> NoReturn:
    """Run the calls that arrive on a socket, until it closes."""
    global _connection
    _connection = Connection(handle)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks leave no zombies
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _limit(resource.RLIMIT_AS, MEMORY_GIB << 30)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    with contextlib.suppress(EOFError, OSError):
        while True:
            _connection.send(_run(*_connection.recv()))
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all forks, since a container may have no init to adopt them
    os._exit(0)


def fork() -> int:
    """Start a copy of this worker on the socket that is sent next, and return its process id."""
    handle = recv_handle(_connection)
    if not (pid := os.fork()):
        _connection.close()
        serve(handle)
    os.close(handle)
    return pid


def ask(question: Any) -> Any:
    """Put a question to the caller, in the middle of a call."""
    _connection.send(Message("question", question))
    return _connection.recv()


def _run(function: Any, arguments: tuple[Any, ...], seconds: float) -> Message:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    started = time.process_time()
    try:
        return Message("result", function(*arguments), time.process_time() - started)
    except RecursionError:
        return Message("error", "it is nested too deeply")
    except MemoryError:
        return Message("error", f"it needs more than {MEMORY_GIB} GiB of memory")
    except BaseException as error:  # a panic in Rust is no Exception
        return Message("error", first_line(str(error)))


def _limit(kind: int, amount: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # the hard limit is lower, or macOS refuses
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))


def first_line(error: str) -> str:
    return (error.splitlines() or ["it is faulty"])[0].rstrip(".")[:300]
