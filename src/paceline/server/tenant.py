"""The state that the server keeps for each API key: its queue, threads and stored responses."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Annotated, Any, TypeAlias, TypeVar

import fastapi

from paceline.concurrency import on_event_loop, raise_if_cancelled, run_cancellable
from paceline.engine.request import Event, Request
from paceline.inputs.prompts import ChatPrompt, Prompt
from paceline.kv_cache.conversation import cache_scope
from paceline.options import RequestOptions
from paceline.runtime.base import Runtime
from paceline.runtime.cache_commands import CacheCommands
from paceline.runtime.embedding.embedder import PendingEmbedding
from paceline.server.errors import invalid, queue_full
from paceline.server.response_store import ResponseStore
from paceline.server.service import Service, SlotUse

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
PromptsAndOptions: TypeAlias = tuple[Sequence[Prompt | ChatPrompt], RequestOptions]

# Unsent tokens beyond which a slow client's requests are paused. A judgement: with 256 logprobs
# for each token, they take about 15 MiB.
MAX_BACKLOG_TOKENS = 256


class RequestGroup:
    """The engine requests of one HTTP request, and the queue of their unsent chunks.

    There is an engine request for each prompt and choice. All are paused while the client reads too
    slowly.
    """

    # `Tenant.generate` sets these two before it submits the requests.
    options: RequestOptions
    cache_scope: str

    def __init__(self, runtime: Runtime, number: int, size: int, control_id: str | None) -> None:
        self.number = number
        """The HTTP request's serial number, which the log and /slots show."""
        self.control_id = control_id
        """The id by which /v1/chat/completions/control finds this group, or None if it may not."""
        self.requests: list[Request] = []
        self.unfinished = set(range(size))
        self.backlog_tokens = 0
        self.paused: set[Request] = set()
        self._runtime = runtime
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()

    def put(self, index: int, event: Event) -> None:
        """Queue a chunk or error of request `index`. Pause the group if too much is unsent."""
        self._events.put_nowait((index, event))
        self.backlog_tokens += _backlog_size(event)
        if isinstance(event, Exception) or event.reply:
            self.unfinished.discard(index)
        elif self.backlog_tokens > MAX_BACKLOG_TOKENS:
            for request in set(self.requests) - self.paused:
                self.paused.add(request)
                self._runtime.pause(request)

    async def get(self) -> tuple[int, Event]:
        """Wait for the next chunk or error. Paused requests resume once the queue is empty."""
        if self._events.empty():
            while self.paused:
                self._runtime.resume(self.paused.pop())
        else:
            await asyncio.sleep(0)  # or else sending a backlog would block the event loop
        index, event = await self._events.get()
        self.backlog_tokens -= _backlog_size(event)
        return index, event

    def release(self) -> None:
        """Break this group's reference cycle with its requests, to free their memory at once."""
        self.requests, self.paused = [], set()


def _backlog_size(event: Event) -> int:
    return 1 if isinstance(event, Exception) else max(len(event.token_ids), 1)


class Tenant:
    """One API key's access to the model, with a queue and threads that no other key can use up."""

    def __init__(self, service: Service, name: str) -> None:
        self.service = service
        self.name = name
        """The digest of the API key, or "" if the server has no API keys."""
        self.request_groups: set[RequestGroup] = set()
        self.defaults: dict[str, Any] = {}
        """Default request options that this API key has set for its later requests."""
        self.responses = ResponseStore(service.options.responses_ram << 20)
        self._num_embedding_calls = 0
        self._threads = service.create_thread_pool()
        # A cache command may wait for a whole reply, and must not take the threads that it needs.
        self._cache_threads = service.create_thread_pool()

    def cache_scope(self, cache_salt: object) -> str:
        """Return the prefix cache scope of this API key and `cache_salt` (None for the default)."""
        salt = self.service.description.defaults.cache_salt
        if cache_salt is not None:
            salt = RequestOptions.parse({"cache_salt": cache_salt}).cache_salt
        return cache_scope(self.name, salt)

    async def run_in_thread(self, work: Callable[[], Result]) -> Result:
        """Run `work` on one of this API key's threads. Cancelling the caller cancels the work."""
        return await run_cancellable(work, self._threads)

    async def run_with_runtime(self, work: Callable[[Runtime], Result]) -> Result:
        """Run `work` on a thread with the loaded model, for example to tokenize a text."""
        async with self.service.use_runtime() as runtime:
            return await self.run_in_thread(partial(work, runtime))

    async def run_cache_command(self, command: Callable[[CacheCommands], Result]) -> Result:
        """Run a command that saves, restores or erases a conversation, on a thread."""
        async with self.service.use_runtime() as runtime:
            work = partial(command, runtime.conversations)
            return await run_cancellable(work, self._cache_threads)

    async def embed(
        self, start: Callable[[Runtime], PendingEmbedding[Result]]
    ) -> tuple[Result, int]:
        """Run an embedding or reranking call, and return its result and number of input tokens.

        `start` submits the call. It takes one place in the queue, however many inputs it has.
        """

        def submit() -> PendingEmbedding[Result]:
            pending = start(runtime)
            at_exit(pending.job.future.cancel)
            return pending

        async with self.service.use_runtime() as runtime:
            self._check_capacity(1, 1)
            self._num_embedding_calls += 1
            try:
                with _exit_callbacks() as at_exit:
                    pending = await self.run_in_thread(submit)
                    return await pending.outcome(), pending.job.tokens
            finally:
                self._num_embedding_calls -= 1

    @contextlib.asynccontextmanager
    async def generate(
        self,
        prepare: Callable[[Runtime], PromptsAndOptions],
        num_prompts: int,
        num_choices: int,
        control_id: str | None,
    ) -> AsyncIterator[RequestGroup]:
        """Submit an engine request for each prompt and choice, and yield them as a group.

        `prepare` builds the prompts and request options, on a thread. Leaving the `async with`
        block cancels the requests that are unfinished.
        """

        @on_event_loop
        def deliver(index: int, event: Event) -> None:
            group.put(index, event)
            self._record(group, event)

        def submit() -> None:
            prompts, options = prepare(runtime)
            group.options = options
            group.cache_scope = cache_scope(self.name, options.cache_salt)
            pairs = itertools.product(prompts, range(num_choices))
            for index, (prompt, choice) in enumerate(pairs):
                raise_if_cancelled()
                # Progress chunks let a handler open its stream during a long prefill.
                overrides = {"choice": options.choice + choice, "return_progress": True}
                request = runtime.submit(
                    prompt,
                    options.model_copy(update=overrides),
                    partial(deliver, index),
                    streams=True,
                    tenant=self.name,
                )
                group.requests.append(request)
                at_exit(partial(runtime.cancel, request))

        async with self.service.use_runtime() as runtime:
            self._check_capacity(num_prompts, num_choices)
            number = next(self.service.request_numbers)
            group = RequestGroup(runtime, number, num_prompts * num_choices, control_id)
            self.request_groups.add(group)
            try:
                with _exit_callbacks() as at_exit:
                    await self.run_in_thread(submit)
                    yield group
            finally:
                self.request_groups.remove(group)
                group.release()

    def _check_capacity(self, num_prompts: int, num_choices: int) -> None:
        """Raise 503 if this API key's queue is too full, or 400 if the requests could never fit."""
        slots = self.service.description.info.parallel
        capacity = slots + self.service.options.max_queue
        wanted = num_prompts * num_choices
        if num_choices > slots:
            raise invalid("n", f"it should be at most the number of slots, {slots}")
        if wanted > capacity:
            raise invalid("prompt", f"it asks for more than {capacity} replies at once")
        generating = sum(len(group.unfinished) for group in self.request_groups)
        if wanted + generating + self._num_embedding_calls > capacity:
            raise queue_full()

    def _record(self, group: RequestGroup, event: Event) -> None:
        """Update /slots, /metrics and the log from a chunk."""
        if isinstance(event, Exception):
            return
        if event.timing and event.timing.slot is not None:
            use = SlotUse(group.number, group.cache_scope, group.options)
            self.service.last_slot_uses[event.timing.slot] = use
        if reply := event.reply:
            self.service.metrics.record_reply(reply.stats)
            logger.info("Request %d, %s: %s", group.number, reply.finish_reason, reply.stats)


@contextlib.contextmanager
def _exit_callbacks() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Yield a function with which any thread can register a callback to run when `with` exits.

    Unlike with `ExitStack`, a callback that is registered after the end is called at once. That
    happens when a thread outlives its cancelled caller.
    """
    ended = Future[None]()
    try:
        yield lambda callback: ended.add_done_callback(lambda _: callback())
    finally:
        ended.set_result(None)


async def get_tenant(request: fastapi.Request) -> Tenant:
    """Return the `Tenant` of the HTTP request's API key, creating it at the key's first use."""
    tenants: dict[str, Tenant] = request.app.state.tenants
    name = request.scope["tenant"]  # set by AccessMiddleware
    if name not in tenants:
        tenants[name] = Tenant(request.app.state.service, name)
    return tenants[name]


SavedTenants: TypeAlias = dict[str, tuple[dict[str, Any], ResponseStore]]
"""Each API key's default options and stored responses, to carry them to another process."""


def save_tenants(app: fastapi.FastAPI) -> SavedTenants:
    return {name: (each.defaults, each.responses) for name, each in app.state.tenants.items()}


def restore_tenants(app: fastapi.FastAPI, saved: SavedTenants) -> None:
    for name, state in saved.items():
        tenant = app.state.tenants[name] = Tenant(app.state.service, name)
        tenant.defaults, tenant.responses = state


TenantDep = Annotated[Tenant, fastapi.Depends(get_tenant)]
"""The annotation with which a FastAPI route's parameter receives the caller's `Tenant`."""
