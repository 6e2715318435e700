"""The model behind the routes: whether it is loaded, and who is using it."""

import asyncio
import contextlib
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from secrets import token_hex
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import Depends
from fastapi import Request as HttpRequest

from paceline.api.conversations import Conversations
from paceline.api.embedder import Pending
from paceline.api.info import ModelInfo
from paceline.api.prompts import Messages, Prompt
from paceline.api.runtime import Runtime
from paceline.chat.dialect import Dialect
from paceline.engine.request import Event, Request
from paceline.engine.results import Reply
from paceline.options import RequestOptions
from paceline.options.server import ServerOptions
from paceline.server.errors import HttpError, invalid
from paceline.server.metrics import Ledger

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_MANAGERS = 32


class Description(NamedTuple):
    """What can be told of the model also while it sleeps."""

    info: ModelInfo
    defaults: RequestOptions
    template: str
    dialect: Dialect
    vocabulary_kind: int
    bos: str
    eos: str
    end_tokens: Sequence[int]
    serves_embeddings: bool

    @classmethod
    def of(cls, runtime: Runtime) -> "Description":
        with runtime.vocabulary() as vocabulary:
            return cls(
                runtime.info,
                runtime.options({}),
                runtime.chat.template.source,
                runtime.chat.dialect,
                vocabulary.kind,
                vocabulary.spelling(vocabulary.bos),
                vocabulary.spelling(vocabulary.eos),
                vocabulary.end_tokens,
                runtime.serves_embeddings,
            )

    @property
    def name(self) -> str:
        return min(self.info.aliases, default=str(self.info.path))


class Job:
    """The engine's requests for one of a client's: one for each prompt and choice."""

    options: RequestOptions

    def __init__(self, number: int, size: int, handle: str | None) -> None:
        self.number = number
        self.handle = handle
        """What the client may call it by."""
        self.requests: list[Request] = []
        self.unfinished = set(range(size))
        # Without a bound, so that a reader who stalls holds up nobody. A reply has an end.
        self.events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()


class Service:
    """All but `load`, `cancel` and `close` belongs to the event loop."""

    def __init__(self, options: ServerOptions, load: Callable[[], Runtime]) -> None:
        self.options = options
        self.started = int(time.time())
        self.media_marker = os.environ.get("LLAMA_MEDIA_MARKER") or f"<__media_{token_hex()}__>"
        self.jobs: set[Job] = set()
        self.last_in_slot: dict[int, tuple[int, RequestOptions]] = {}
        self.ledger = Ledger()
        self.defaults: dict[str, Any] = {}
        """Request options that clients have set for everybody."""
        self._pending = 0
        self._load = load
        self._runtime: Runtime | None = None
        self._description: Description | None = None
        self._changing = asyncio.Lock()
        self._users = 0
        self._last_used = time.monotonic()
        self._numbers = itertools.count()
        self._managers = ThreadPoolExecutor(_MANAGERS)

    def load(self) -> None:
        runtime = self._load()
        self._last_used = time.monotonic()
        self._runtime, self._description = runtime, Description.of(runtime)

    def cancel(self) -> None:
        if runtime := self._runtime:
            runtime.cancel_all()

    def close(self) -> None:
        if runtime := self._runtime:
            runtime.close()
        self._managers.shutdown(wait=False)

    @property
    def description(self) -> Description:
        self.check_loaded()
        assert self._description
        return self._description

    def check_loaded(self) -> None:
        if not self._description:
            raise HttpError(503, "Loading model")

    @property
    def is_sleeping(self) -> bool:
        return self._runtime is None

    @property
    def running(self) -> list[Request]:
        return self._runtime.running if self._runtime else []

    @property
    def counts(self) -> Counter[str]:
        return self.ledger.counts(self._runtime.metrics if self._runtime else None)

    async def call(self, work: Callable[[Runtime], Result]) -> Result:
        """On a thread, since templates, tokenizers and grammars take their time."""
        async with self._awake() as runtime:
            return await asyncio.to_thread(work, runtime)

    async def manage(self, work: Callable[[Conversations], Result]) -> Result:
        """On threads of their own: these may wait for a whole reply, and requests must not."""
        async with self._awake() as runtime:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._managers, work, runtime.conversations)

    @contextlib.asynccontextmanager
    async def pending(
        self, start: Callable[[Runtime], Pending[Result]]
    ) -> AsyncIterator[Pending[Result]]:
        """Embedding or ranking, which takes one place in the queue however many inputs it has."""
        self.check_room(1, 1)
        self._pending += 1
        try:
            async with self._awake() as runtime:
                pending = await asyncio.to_thread(start, runtime)
                try:
                    yield pending
                finally:
                    pending.job.future.cancel()
        finally:
            self._pending -= 1

    @contextlib.asynccontextmanager
    async def job(
        self,
        prompts: Sequence[Prompt | Messages],
        keywords: Mapping[str, Any],
        choices: int,
        handle: str | None,
    ) -> AsyncIterator[Job]:
        """Whatever is left of it at the end is cancelled."""
        self.check_room(len(prompts), choices)
        job = Job(next(self._numbers), len(prompts) * choices, handle)
        loop = asyncio.get_running_loop()

        def deliver(index: int, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._receive, job, index, event)

        def submit(runtime: Runtime) -> None:
            job.options = options = runtime.options(keywords)
            for index, (prompt, choice) in enumerate(itertools.product(prompts, range(choices))):
                own = {"choice": options.choice + choice, "return_progress": True}
                listener = partial(deliver, index)
                job.requests.append(
                    runtime.submit(prompt, options.model_copy(update=own), listener, streams=True)
                )

        self.jobs.add(job)
        try:
            async with self._awake() as runtime:
                try:
                    await asyncio.to_thread(submit, runtime)
                    yield job
                finally:
                    for request in job.requests:
                        runtime.cancel(request)
        finally:
            self.jobs.remove(job)
            job.requests = []  # they refer to the job, and are too large to wait for the collector

    def check_room(self, prompts: int, choices: int) -> None:
        slots = self.description.info.parallel
        capacity = slots + self.options.max_queue
        if choices > slots:
            raise invalid("n", f"it should be at most the number of slots, {slots}")
        if prompts * choices > capacity:
            raise invalid("prompt", f"it asks for more than {capacity} replies at once")
        taken = self._pending + sum(len(job.unfinished) for job in self.jobs)
        if prompts * choices + taken > capacity:
            raise HttpError(503, "The queue is full; try again shortly.")

    def _receive(self, job: Job, index: int, event: Event) -> None:
        job.events.put_nowait((index, event))
        if isinstance(event, Exception) or event.reply:
            job.unfinished.discard(index)
        if isinstance(event, Exception):
            return
        if event.timing and event.timing.slot is not None:
            self.last_in_slot[event.timing.slot] = job.number, job.options
        if event.reply:
            self._record(job, event.reply)

    def _record(self, job: Job, reply: Reply) -> None:
        self.ledger.record(reply.stats)
        logger.info("Request %d, %s: %s", job.number, reply.finish_reason, reply.stats)

    @contextlib.asynccontextmanager
    async def _awake(self) -> AsyncIterator[Runtime]:
        self.check_loaded()
        self._users += 1
        try:
            async with self._changing:
                if not self._runtime:
                    await asyncio.to_thread(self.load)
            assert self._runtime
            yield self._runtime
        finally:
            self._users -= 1
            self._last_used = time.monotonic()

    async def sleep_when_idle(self) -> None:
        patience = self.options.sleep_idle_seconds
        while patience > 0:
            await asyncio.sleep(min(patience / 4, 1))
            is_idle = not self._users and time.monotonic() - self._last_used > patience
            if is_idle and (runtime := self._runtime):
                async with self._changing:
                    self.ledger.retire(runtime.metrics)
                    self._runtime = None
                    await asyncio.to_thread(runtime.close)
                logger.info("The model is unloaded until the next request.")


async def _service(request: HttpRequest) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
