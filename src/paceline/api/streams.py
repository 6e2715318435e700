"""Replies that arrive a chunk at a time."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self, TypeVar

from paceline.api.runtime import Runtime
from paceline.engine.request import Event, Request
from paceline.engine.results import Chunk, Reply

Item = TypeVar("Item")


def deliver_to(queue: asyncio.Queue[Item]) -> Callable[[Item], None]:
    """A way for the compute thread to put items into a queue of the running event loop."""
    loop = asyncio.get_running_loop()

    def deliver(item: Item) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(queue.put_nowait, item)

    return deliver


class _BaseStream:
    def __init__(self, owner: object, runtime: Runtime, request: Request) -> None:
        self._owner = owner  # the model stays loaded for as long as a stream of it is in use
        self._cancel = weakref.finalize(self, runtime.cancel, request)
        self._cancel.atexit = False
        self._is_over = False
        self.reply: Reply | None = None
        """The whole reply, once the last chunk has been read."""

    def cancel(self) -> None:
        """End the reply at the next step. What it has so far can still be read."""
        self._cancel()

    def _take(self, event: Event) -> Chunk:
        if isinstance(event, Exception):
            self._is_over = True
            raise event
        self.reply = event.reply
        self._is_over = event.reply is not None
        return event


class Stream(_BaseStream):
    """An iterator of chunks. Leaving its `with` block, or dropping it, cancels the request."""

    def __init__(
        self, owner: object, runtime: Runtime, request: Request, events: SimpleQueue[Event]
    ) -> None:
        super().__init__(owner, runtime, request)
        self._events = events

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._is_over:
            raise StopIteration
        return self._take(self._events.get())

    def result(self) -> Reply:
        """Wait for the end."""
        for _ in self:
            pass
        assert self.reply, "the stream has already raised its error"
        return self.reply

    def close(self) -> None:
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class AsyncStream(_BaseStream):
    """`Stream` for `async for`."""

    def __init__(
        self, owner: object, runtime: Runtime, request: Request, events: asyncio.Queue[Event]
    ) -> None:
        super().__init__(owner, runtime, request)
        self._events = events

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._is_over:
            raise StopAsyncIteration
        return self._take(await self._events.get())

    async def result(self) -> Reply:
        """Wait for the end."""
        async for _ in self:
            pass
        assert self.reply, "the stream has already raised its error"
        return self.reply

    async def aclose(self) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()
