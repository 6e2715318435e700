"""`Stream` and `AsyncStream`, which deliver a reply one chunk at a time."""

import asyncio
import os
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, Self

from paceline.engine.request import Event
from paceline.engine.results import Chunk, Reply
from paceline.errors import ClosedError
from paceline.options.python_types import Parsed
from paceline.runtime.base import FORKED_WHILE_BUSY
from paceline.runtime.submission import Submission


class _BaseStream(Generic[Parsed]):
    """Base class of `Stream` and `AsyncStream`. Garbage collection cancels the stream's request."""

    def __init__(self, owner: object, submission: Submission) -> None:
        self._owner = owner  # the model stays loaded for as long as a stream of it is in use
        self._cancel = weakref.finalize(self, submission.cancel)
        self._cancel.atexit = False
        self._pid = os.getpid()
        self._error: Exception | None = None
        self.reply: Reply[Parsed] | None = None
        """The whole reply, once the last chunk has been read."""

    def cancel(self) -> None:
        """End the request at the next step. The chunks that it has produced can still be read."""
        self._cancel()

    def _has_more(self) -> bool:
        if self.reply or self._error:
            return False
        if os.getpid() != self._pid:
            raise ClosedError(FORKED_WHILE_BUSY)
        return True

    def _handle_event(self, event: Event, put_back: Callable[[Event], None]) -> Chunk | None:
        """Return `event` if it is a chunk, or raise it if it is an error.

        The final event goes back into the queue through `put_back`, to wake any other reader of the
        stream. Returns None if another reader has already received the last chunk.
        """
        was_finished = self.reply is not None
        if isinstance(event, Exception):
            self._error = event
            put_back(event)
            raise event
        if event.reply:
            self.reply = event.reply
            put_back(event)
        return None if was_finished and event.reply else event

    def _result(self) -> Reply[Parsed]:
        if self._error:
            raise self._error
        assert self.reply
        return self.reply


class Stream(_BaseStream[Parsed]):
    """An iterator over the chunks of a reply.

    Leaving its `with` block, or dropping it, cancels the request.
    """

    def __init__(self, owner: object, submission: Submission, events: SimpleQueue[Event]) -> None:
        super().__init__(owner, submission)
        self._events = events

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        events = self._events
        if self._has_more() and (chunk := self._handle_event(events.get(), events.put)):
            return chunk
        raise StopIteration

    def result(self) -> Reply[Parsed]:
        """Wait until the request ends, and return the whole reply. Unread chunks are skipped."""
        for _ in self:
            pass
        return self._result()

    def close(self) -> None:
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class AsyncStream(_BaseStream[Parsed]):
    """An asynchronous iterator over the chunks of a reply, with the behaviour of `Stream`."""

    def __init__(self, owner: object, submission: Submission, events: asyncio.Queue[Event]) -> None:
        super().__init__(owner, submission)
        self._events = events

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        events = self._events
        if self._has_more() and (
            chunk := self._handle_event(await events.get(), events.put_nowait)
        ):
            return chunk
        raise StopAsyncIteration

    async def result(self) -> Reply[Parsed]:
        """Wait until the request ends, and return the whole reply. Unread chunks are skipped."""
        async for _ in self:
            pass
        return self._result()

    async def aclose(self) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()
