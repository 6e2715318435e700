"""The base class that runs a generation request and sends its reply, streamed or not."""

import asyncio
import contextlib
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from paceline.engine.results import Chunk, Reply
from paceline.inputs.prompts import ChatPrompt, Prompt
from paceline.options import RequestOptions
from paceline.runtime.base import Runtime
from paceline.server import wire
from paceline.server.bodies import GenerationBody, extract_option_keywords
from paceline.server.errors import HttpError, shutting_down
from paceline.server.json_route import run_until_disconnect
from paceline.server.tenant import PromptsAndOptions, RequestGroup, Tenant
from paceline.server.wire import Json

_MIN_PING_SECONDS = 0.01  # a judgement; keeps a client from making the event loop spin on pings
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or else nginx would hold the events back
]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


class GenerationHandler(Response, ABC):
    """Runs one HTTP generation request. A subclass translates to and from its protocol's JSON.

    A route returns the handler as its response, and generation starts when Starlette calls the
    handler. So it can cancel generation when the client disconnects, whether or not it streams.
    """

    id_prefix = ""
    stream_type = wire.EVENT_STREAM
    uses_named_events = False
    """Whether each server-sent event has an `event:` line with its type."""
    num_prompts = 1
    is_controllable = False
    """Whether /v1/chat/completions/control may find this request by its id."""
    group: RequestGroup
    """The engine requests, one for each prompt and choice. Set once they are submitted."""

    def __init__(self, tenant: Tenant, body: GenerationBody) -> None:
        super().__init__()
        self.tenant = tenant
        self.service = tenant.service
        self.request_body = body
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.model_name = self.service.description.name
        self._has_sent_headers = False

    # Translating the request. These methods run on a worker thread.

    @abstractmethod
    def build_prompts(
        self, runtime: Runtime, options: RequestOptions
    ) -> Sequence[Prompt | ChatPrompt]:
        """Build the HTTP request's prompts for the engine. There must be `num_prompts` of them."""

    @abstractmethod
    def option_fields(self) -> Mapping[str, Any]:
        """Return the body's request options under llama-server's names. Other keys are ignored."""

    def option_keywords(self) -> dict[str, Any]:
        """Return keywords for `Runtime.options`: the API key's defaults, updated from the body."""
        drafters = self.service.description.info.drafters
        keywords = self.tenant.defaults | extract_option_keywords(self.option_fields(), drafters)
        if self.request_body.return_drafters:
            keywords["chunk_per_token"] = True
        return keywords

    def prepare(self, runtime: Runtime) -> PromptsAndOptions:
        options = runtime.options(self.option_keywords())
        return self.build_prompts(runtime, options), options

    # Translating the reply. `index` counts through the choices of each prompt in turn.

    @abstractmethod
    def build_response(self, replies: Sequence[Reply]) -> Any:
        """Build the JSON body of a response that is not streamed."""

    @abstractmethod
    def chunk_events(self, index: int, chunk: Chunk) -> Iterable[Json]:
        """Return the stream events for a chunk of generated output.

        It is also called if the response is not streamed, so that a subclass can collect state.
        """

    def start_events(self, chunk: Chunk) -> Iterable[Json]:
        """Return the events that open the stream. Called for each chunk before the first token."""
        return ()

    def progress_events(self, index: int, extras: Json) -> Iterable[Json]:
        """Return stream events that carry `extras`: prefill progress, or a diffusion canvas."""
        return ()

    def ping_events(self) -> Iterable[Json]:
        """Return keep-alive events, for clients whose timeout an SSE comment does not reset."""
        return ()

    def final_events(self, replies: Sequence[Reply]) -> Iterable[Json | str]:
        """Return the events that end the stream once every reply is finished."""
        return ()

    def sends_error_as_event(self, error: HttpError) -> bool:
        """Whether to report an error as a stream event, and not as the HTTP status."""
        return self._has_sent_headers

    def error_events(self, error: HttpError, error_json: Json) -> Iterable[Json]:
        """Return the events that end the stream with an error."""
        return [error_json]

    def event_extras(self, chunk: Chunk) -> Json:
        """Return the event fields requested with `return_drafters` or `timings_per_token`."""
        extras: Json = {"drafters": chunk.drafters} if self.request_body.return_drafters else {}
        if self.request_body.timings_per_token and chunk.timing:
            extras["timings"] = chunk.timing.timings
        return extras

    # Running the request.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            async with asyncio.timeout(self.service.options.timeout):
                await send(message)

        with contextlib.suppress(TimeoutError):  # the client has stopped reading
            await run_until_disconnect(self._respond(scope, receive, send_with_timeout), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, tenant = self.request_body, self.tenant
        control_id = self.id if self.is_controllable else None
        try:
            async with tenant.generate(
                self.prepare, self.num_prompts, body.num_choices, control_id
            ) as self.group:
                replies = await self._stream_chunks(send)
                # With many logprobs this takes seconds, for which other streams must not wait.
                ending = await tenant.run_in_thread(lambda: self._encode_ending(replies))
        except TimeoutError:
            raise
        except Exception as cause:
            error = HttpError.from_exception(cause)
            if not self.sends_error_as_event(error):
                raise error from None
            ending = self._encode_events(self.error_events(error, error.to_json(scope["path"])))
        if body.stream:
            await self._send_events(send, ending, is_last=True)
        else:
            await Response(ending, media_type="application/json")(scope, receive, send)

    async def _stream_chunks(self, send: Send) -> list[Reply]:
        """Send each chunk's events, and pings during silences. Return the finished replies."""
        replies: dict[int, Reply] = {}
        ping_interval = self._ping_interval()
        last_sent = time.monotonic()
        while len(replies) < len(self.group.requests):
            until_ping = last_sent + ping_interval - time.monotonic() if ping_interval else None
            try:
                async with asyncio.timeout(until_ping):
                    index, chunk = await self.group.get()
            except TimeoutError:
                await self._send_events(send, wire.PING + self._encode_events(self.ping_events()))
                last_sent = time.monotonic()
                continue
            if isinstance(chunk, Exception):
                raise chunk
            if chunk.finish_reason == "cancelled":
                raise shutting_down()
            if chunk.reply:
                replies[index] = chunk.reply
            if chunk.prompt_logprobs:  # too many to encode on the event loop
                data = await self.tenant.run_in_thread(partial(self._encode_chunk, index, chunk))
            else:
                data = self._encode_chunk(index, chunk)
            if data:
                await self._send_events(send, data)
                last_sent = time.monotonic()
        return [replies[index] for index in sorted(replies)]

    def _ping_interval(self) -> float | None:
        """Return the seconds of silence after which to send a ping, or None for no pings."""
        seconds = self.request_body.sse_ping_interval or self.service.options.sse_ping_interval
        has_comments = self.request_body.stream and self.stream_type == wire.EVENT_STREAM
        return max(seconds, _MIN_PING_SECONDS) if has_comments and seconds > 0 else None

    def _translate_chunk(self, index: int, chunk: Chunk) -> Iterable[Json]:
        """Return the events for any chunk: a diffusion canvas, output, or prefill progress."""
        timing = chunk.timing
        assert timing
        if chunk.canvas:
            extras: Json = {"canvas": vars(chunk.canvas)}
        elif timing.generated_tokens or chunk.reply:
            return self.chunk_events(index, chunk)
        elif self.group.options.return_progress:
            progress = {
                "total": self.group.requests[index].num_prompt_tokens,
                "cache": timing.cached_tokens,
                "processed": timing.prompt_tokens,
                "time_ms": round(timing.prompt_seconds * 1000),
            }
            extras = {"prompt_progress": progress, **self.event_extras(chunk)}
        else:
            return self.start_events(chunk)
        return [*self.start_events(chunk), *self.progress_events(index, extras)]

    def _encode_chunk(self, index: int, chunk: Chunk) -> bytes:
        events = list(self._translate_chunk(index, chunk))  # runs a generator even without a stream
        return self._encode_events(events) if self.request_body.stream else b""

    def _encode_ending(self, replies: Sequence[Reply]) -> bytes:
        """Encode the final events of a streamed response, or the whole body of one not streamed."""
        if self.request_body.stream:
            return self._encode_events(self.final_events(replies))
        return wire.encode_json(self.build_response(replies))

    def _encode_events(self, events: Iterable[Json | str]) -> bytes:
        if self.stream_type == wire.JSON_LINES:
            return b"".join(map(wire.encode_line, events))
        return b"".join(wire.encode_event(each, is_named=self.uses_named_events) for each in events)

    async def _send_events(self, send: Send, data: bytes, *, is_last: bool = False) -> None:
        # Status 200 waits for the first event, so that an earlier error can have its own status.
        if not self._has_sent_headers:
            self._has_sent_headers = True
            headers = [(b"content-type", self.stream_type), *_STREAM_HEADERS]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})
