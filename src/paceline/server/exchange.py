"""A generating request from its body to its last byte. A protocol supplies only the wording."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from paceline.api.prompts import Messages, Prompt
from paceline.engine.results import Chunk, Reply
from paceline.server import wire
from paceline.server.bodies import GenerationBody, given, request_keywords
from paceline.server.errors import HttpError
from paceline.server.messages import without_billing
from paceline.server.service import Job, Service
from paceline.server.wire import Json

_SHORTEST_SILENCE = 0.01  # seconds
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


class Exchange(Response, ABC):
    """Being the response itself, it sees the client leave, whether or not it streams."""

    id_prefix = ""
    names_events = False
    job: Job

    def __init__(self, service: Service, body: GenerationBody) -> None:
        super().__init__()
        self.service = service
        self.request_body = body
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.model = service.description.name
        self.is_controlled = False
        self._has_begun = False

    # What a protocol says.

    @abstractmethod
    async def prompts(self) -> Sequence[Prompt | Messages]: ...

    @abstractmethod
    def fields(self) -> Mapping[str, Any]:
        """The request options, as llama-server names them."""

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> Iterable[Json]:
        """Called for every chunk, also if the reply is not streamed."""

    def first_events(self, chunk: Chunk) -> Iterable[Json]:
        """For as long as the prompt is being read."""
        return ()

    def ping_events(self) -> Iterable[Json]:
        """For clients whose patience a comment does not renew."""
        return ()

    def failure_events(self, error: HttpError) -> Iterable[Json]:
        return [({"type": "error"} if self.names_events else {}) | error.body]

    def progress_events(self, index: int, extras: Json) -> Iterable[Json]:
        return ()

    def last_events(self, replies: Sequence[Reply]) -> Iterable[Json | str]:
        return ()

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Any: ...

    def telemetry(self, chunk: Chunk) -> Json:
        """What the request wants added to each event."""
        extras: Json = {"drafters": chunk.drafters} if self.request_body.return_drafters else {}
        if self.request_body.timings_per_token and chunk.timing:
            extras["timings"] = chunk.timing.timings
        return extras

    # What they all do.

    def keywords(self) -> dict[str, Any]:
        keywords = request_keywords(self.fields(), self.service.description.info.drafters)
        keywords = self.service.defaults | given(keywords)
        return keywords | ({"chunk_per_token": True} if self.request_body.return_drafters else {})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keywords, choices = self.keywords(), self.request_body.choices
        handle = self.id if self.is_controlled else None
        async with self.service.job(await self.prompts(), keywords, choices, handle) as self.job:
            answering = asyncio.create_task(self._answer(scope, receive, send))
            await wait_unless_client_leaves(answering, receive)
            if answering.done() and not isinstance(answering.exception(), TimeoutError):
                answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self.service.options.timeout):
                await send(message)

        try:
            replies = await self._follow(send_in_time)
        except TimeoutError:
            raise
        except Exception as error:
            if not self._has_begun:
                raise
            events = self.failure_events(HttpError.of(error))
            await self._stream(send_in_time, events, is_last=True)
            return
        if self.request_body.stream:
            await self._stream(send_in_time, self.last_events(replies), is_last=True)
        else:
            # With many logprobs this takes seconds, for which the other streams must not wait.
            response = await asyncio.to_thread(lambda: wire.JsonResponse(self.whole(replies)))
            await response(scope, receive, send_in_time)

    async def _follow(self, send: Send) -> list[Reply]:
        body = self.request_body
        replies: dict[int, Reply] = {}
        interval = body.sse_ping_interval or self.service.options.sse_ping_interval
        patience = max(interval, _SHORTEST_SILENCE) if body.stream and interval > 0 else None
        quiet_since = time.monotonic()
        while len(replies) < len(self.job.requests):
            try:
                async with asyncio.timeout(patience and quiet_since + patience - time.monotonic()):
                    index, chunk = await self.job.events.get()
            except TimeoutError:
                await self._send(send, wire.PING)
                await self._stream(send, self.ping_events())
                quiet_since = time.monotonic()
                continue
            if isinstance(chunk, Exception):
                raise chunk
            if chunk.finish_reason == "cancelled":
                raise HttpError(503, "The server is shutting down.")
            if chunk.reply:
                replies[index] = chunk.reply
            if (events := list(self._events_of(index, chunk))) and body.stream:
                await self._stream(send, events)
                quiet_since = time.monotonic()
        return [replies[index] for index in sorted(replies)]

    def _events_of(self, index: int, chunk: Chunk) -> Iterable[Json]:
        timing = chunk.timing
        assert timing
        if chunk.canvas:
            return [
                *self.first_events(chunk),
                *self.progress_events(index, {"canvas": vars(chunk.canvas)}),
            ]
        if timing.generated_tokens or chunk.reply:
            return self.events(index, chunk)
        events = list(self.first_events(chunk))
        if not self.job.options.return_progress:
            return events
        progress = {
            "total": self.job.requests[index].prompt_cells,
            "cache": timing.cached_tokens,
            "processed": timing.prompt_tokens,
            "time_ms": round(timing.prompt_seconds * 1000),
        }
        extras = {"prompt_progress": progress, **self.telemetry(chunk)}
        return [*events, *self.progress_events(index, extras)]

    async def _stream(
        self, send: Send, events: Iterable[Json | str], *, is_last: bool = False
    ) -> None:
        data = b"".join(wire.event(each, is_named=self.names_events) for each in events)
        await self._send(send, data, is_last=is_last)

    async def _send(self, send: Send, data: bytes, *, is_last: bool = False) -> None:
        """The status waits for the first bytes, so that an early failure can still have its own."""
        if not self._has_begun:
            self._has_begun = True
            headers = list(_STREAM_HEADERS)
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})


class ChatExchange(Exchange):
    @abstractmethod
    def messages(self) -> Sequence[Any]:
        """In OpenAI's form."""

    @property
    def sees_images(self) -> bool:
        return "image" in self.service.description.info.modalities

    async def prompts(self) -> list[Messages]:
        return [Messages(list(without_billing(self.messages())))]

    async def rendered(self) -> str:
        (prompt,), keywords = await self.prompts(), self.keywords()
        return await self.service.call(
            lambda runtime: runtime.render(prompt.conversation, runtime.options(keywords))
        )

    async def counted(self) -> int:
        (prompt,), keywords = await self.prompts(), self.keywords()
        return await self.service.call(
            lambda runtime: runtime.count(prompt.conversation, runtime.options(keywords))
        )


async def wait_unless_client_leaves(task: asyncio.Task[Any], receive: Receive) -> None:
    """If the client leaves first, the task is cancelled."""
    leaving = asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        leaving.cancel()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
