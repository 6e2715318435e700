"""Cancelling work on a thread together with the task that awaits it.

A thread cannot be interrupted, so long work calls `raise_if_cancelled` now and then.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor
from typing import TypeVar

Result = TypeVar("Result")

_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")


async def run_cancellable(work: Callable[[], Result], executor: Executor | None = None) -> Result:
    """Run `work` on a thread. If this is cancelled, `raise_if_cancelled` raises on that thread."""
    cancelled, context = threading.Event(), contextvars.copy_context()
    context.run(_cancelled.set, cancelled)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, context.run, work)
    except asyncio.CancelledError:
        cancelled.set()
        raise


def raise_if_cancelled() -> None:
    """Raise `concurrent.futures.CancelledError` if nobody awaits this thread's work any more."""
    if (cancelled := _cancelled.get(None)) and cancelled.is_set():
        raise CancelledError
