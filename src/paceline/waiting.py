"""Waiting for the work of other threads."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

_SLICE = 0.2  # seconds


def fulfil(future: Future[Result], task: Callable[[], Result]) -> None:
    """Run a task, and give the future its result or its error."""
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)


def wait_in_slices(wait: Callable[[float], object], timeout: float | None = None) -> None:
    """Wait so that a signal can end the wait.

    The system may hand a signal to any thread, but Python runs its handler only on the main one,
    and does not wake that from a wait. `wait` blocks for at most the seconds that it is given, and
    returns whether the wait is over.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > 0 and not wait(min(left, _SLICE)):
        pass
