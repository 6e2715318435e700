"""The served model's life cycle: loading it, unloading it when idle, and reloading its file."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex
from typing import Annotated, NamedTuple

import fastapi

from paceline.chat.dialect import Dialect
from paceline.chat.strings import without_surrogates
from paceline.engine.request import Request
from paceline.hub.names import public_name
from paceline.hub.ollama import Modelfile, read_modelfile
from paceline.options import RequestOptions
from paceline.options.server import ServerOptions
from paceline.runtime.base import Runtime
from paceline.runtime.info import ModelInfo
from paceline.server.errors import HttpError, shutting_down
from paceline.server.metrics import ServerMetrics

logger = logging.getLogger(__name__)

# These values are judgements.
_CHECK_SECONDS = 1.0  # between checks for a changed model file
_MIN_CHECK_SECONDS = 0.01  # so that a tiny keep_alive cannot make the event loop spin
_RETRY_SECONDS = 5.0  # between attempts to load a file that failed to load
_SPARE_THREADS = 32  # in a tenant's pool, beyond one for each place in its queue


class ModelDescription(NamedTuple):
    """What the routes report about the model. It stays available while the model is unloaded."""

    info: ModelInfo
    defaults: RequestOptions
    chat_template: str
    dialect: Dialect
    vocabulary_type: int
    bos_token: str
    eos_token: str
    end_tokens: Sequence[int]
    serves_embeddings: bool
    name: str
    """The model's name in responses: its alphabetically first alias, or what it was loaded by."""
    modelfile: Modelfile

    @classmethod
    def from_runtime(cls, runtime: Runtime) -> "ModelDescription":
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
                min(runtime.info.aliases, default=without_surrogates(public_name(runtime.source))),
                read_modelfile(runtime.info.path, runtime.source, *runtime.info.aliases),
            )


class SlotUse(NamedTuple):
    """The latest request that ran in a slot, for /slots."""

    request_number: int
    cache_scope: str
    options: RequestOptions


class Service:
    """The server's state that all API keys share: the loaded model and the metrics.

    Any thread may call `load`, `cancel_requests` and `close`. The rest runs on the event loop.
    """

    def __init__(self, options: ServerOptions, open_runtime: Callable[[], Runtime]) -> None:
        self.options = options
        self.start_time = int(time.time())
        self.media_marker = os.environ.get("LLAMA_MEDIA_MARKER") or f"<__media_{token_hex()}__>"
        """The text that stands for an image or audio clip in a raw prompt."""
        self.request_numbers = itertools.count()
        self.last_slot_uses: dict[int, SlotUse] = {}
        self.metrics = ServerMetrics()
        self._open_runtime = open_runtime
        self._runtime: Runtime | None = None
        self._description: ModelDescription | None = None
        self._reload_reason: str | None = None
        """Why the model has to be loaded again, until that succeeds."""
        self._load_lock = asyncio.Lock()
        self._active_uses: set[asyncio.Timeout] = set()
        """An asyncio timeout per request that uses the model. `cancel_requests` expires them."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_shutting_down = False
        self._last_used = time.monotonic()
        idle_seconds = options.sleep_idle_seconds
        self._keep_alive_seconds = idle_seconds if idle_seconds > 0 else math.inf
        self._thread_pools: list[ThreadPoolExecutor] = []

    def load(self) -> None:
        """Load the model on the calling thread. Until the first load, requests get 503."""
        runtime = self._open_runtime()
        self._last_used = time.monotonic()
        self._runtime, self._description = runtime, ModelDescription.from_runtime(runtime)
        self._reload_reason = None

    def begin_draining(self) -> None:
        """Do nothing: every response of one model ends by itself."""

    def cancel_requests(self) -> None:
        """End every current and future request with a 503, because the server is shutting down."""

        def expire() -> None:
            for timeout in self._active_uses:
                if not timeout.expired():
                    timeout.reschedule(0)

        self._is_shutting_down = True
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(expire)

    def close(self) -> None:
        if runtime := self._runtime:
            runtime.close()
        for pool in self._thread_pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def create_thread_pool(self) -> ThreadPoolExecutor:
        """Create a thread pool that is shut down when the service is closed."""
        pool = ThreadPoolExecutor(self.options.max_queue + _SPARE_THREADS)
        self._thread_pools.append(pool)
        return pool

    @property
    def description(self) -> ModelDescription:
        """The model's description. Raises 503 until the model has been loaded once."""
        self.check_loaded()
        assert self._description
        return self._description

    def check_loaded(self) -> None:
        """Raise 503 until the model has been loaded once."""
        if not self._description:
            raise HttpError(503, "Loading model")

    def check_health(self) -> None:
        """Raise 503 if the model is loading or has failed. A sleeping model is healthy."""
        self.check_loaded()
        if self._reload_reason or self._failure_reason:
            # /health needs no key, so the reason, which names a path, is left to the log.
            raise HttpError(503, "The model has to be loaded again; the log says why.")

    @property
    def _failure_reason(self) -> str | None:
        return self._runtime.failure_reason if self._runtime else None

    @property
    def is_sleeping(self) -> bool:
        """Whether the model is unloaded, as it is after --sleep-idle-seconds."""
        return self._runtime is None

    @property
    def running_requests(self) -> list[Request]:
        return self._runtime.running if self._runtime else []

    @property
    def drafter_failures(self) -> Mapping[str, int]:
        return self._runtime.metrics.drafter_failures if self._runtime else {}

    @property
    def counts(self) -> Counter[str]:
        """The totals behind /metrics, including those of the loaded model's engine."""
        return self.metrics.collect_counts(self._runtime.metrics if self._runtime else None)

    @contextlib.asynccontextmanager
    async def use_runtime(self) -> AsyncIterator[Runtime]:
        """Yield the model's runtime, loading it if needed, and keep it loaded during the block.

        `cancel_requests` interrupts the block with a 503.
        """
        self.check_loaded()
        self._loop = asyncio.get_running_loop()
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                if self._is_shutting_down:
                    raise shutting_down()
                self._active_uses.add(timeout)
                if not self._runtime or self._failure_reason:
                    # A load cannot be stopped, so it has to outlive a client that disconnects.
                    await asyncio.shield(self._ensure_loaded())
                if not self._runtime:
                    raise HttpError(503, self._reload_reason or "Loading model")
                yield self._runtime
        except TimeoutError:
            if timeout.expired():
                raise shutting_down() from None
            raise
        finally:
            self._active_uses.discard(timeout)
            self._last_used = time.monotonic()

    async def watch_model(self) -> None:
        """Until shutdown, reload the model when its file changes, and unload it when it is idle."""
        while not self._is_shutting_down:
            if self._reload_reason or self._failure_reason:
                await self._ensure_loaded()
            await self.unload_if_idle()
            interval = min(self._keep_alive_seconds / 4 or math.inf, _CHECK_SECONDS)
            interval = max(interval, _MIN_CHECK_SECONDS)
            await asyncio.sleep(_RETRY_SECONDS if self._reload_reason else interval)

    def keep_alive(self, seconds: float | None) -> None:
        """From now on, unload the model once it has been idle this long. None changes nothing."""
        if seconds is not None:
            self._keep_alive_seconds, self._last_used = seconds, time.monotonic()

    @property
    def seconds_until_unload(self) -> float:
        idle = 0 if self._active_uses else time.monotonic() - self._last_used
        return self._keep_alive_seconds - idle

    async def unload_if_idle(self) -> None:
        async with self._load_lock:
            if self._runtime and not self._active_uses and self.seconds_until_unload <= 0:
                await self._unload(self._runtime)
                logger.info("The model is unloaded until the next request.")

    async def _ensure_loaded(self) -> None:
        """Load the model if it is unloaded, failed or changed on disk. Errors are only logged."""
        async with self._load_lock:
            if self._runtime and (reason := self._failure_reason):
                self._set_reload_reason(reason)
                await self._unload(self._runtime)
            if not self._runtime:
                try:
                    await asyncio.to_thread(self.load)
                except Exception as error:
                    self._set_reload_reason(str(error))

    def _set_reload_reason(self, reason: str) -> None:
        if reason != self._reload_reason:
            logger.error("%s The server is loading the model again.", reason)
        self._reload_reason = reason

    async def _unload(self, runtime: Runtime) -> None:
        self.metrics.record_unload(runtime.metrics)
        self._runtime = None
        await asyncio.to_thread(runtime.close)


async def _get_service(request: fastapi.Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, fastapi.Depends(_get_service)]
"""The annotation with which a FastAPI route's parameter receives the `Service`."""
