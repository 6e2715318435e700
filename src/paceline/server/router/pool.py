"""Starting a model's process on first use, and stopping others to make room for it."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from paceline.options.server import RouterOptions, ServerOptions
from paceline.server.errors import HttpError, queue_full, shutting_down
from paceline.server.router.catalog import ModelEntry
from paceline.server.router.process import ModelProcess
from paceline.server.tenant import SavedTenants

logger = logging.getLogger(__name__)

_MAX_SLEEP_SECONDS = 3600  # in place of forever


class ProcessPool:
    """The processes of the loaded models. Everything but `close` runs on the event loop.

    Models load one at a time, in the order in which they were asked for. `on_status` gets a model's
    name and its new status: "loading", "loaded" or "unloaded".
    """

    def __init__(
        self,
        limits: RouterOptions,
        options: ServerOptions,
        keys: list[str],
        on_status: Callable[[str, str], None],
    ) -> None:
        self._limits, self._options, self._keys, self._on_status = limits, options, keys, on_status
        self.processes: dict[str, ModelProcess] = {}
        """Every process that has not ended, by its model's name."""
        self.exit_codes: dict[str, int] = {}
        """For each model whose latest process died or failed to load, how that ended."""
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._load_lock = asyncio.Lock()
        self._num_waiting = Counter[tuple[str, str]]()
        """The requests that wait for a load, by model and API key."""
        self._next_to_leave: ModelProcess | None = None
        """A busy process whose new requests wait, so that it makes room for another."""
        self._saved_tenants: dict[str, SavedTenants] = {}
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def status(self, name: str) -> str:
        if self.serving(name):
            return "loaded"
        return "loading" if name in self._loads else "unloaded"

    def serving(self, name: str) -> ModelProcess | None:
        """Return the model's process if it is loaded and running."""
        process = self.processes.get(name)
        is_up = process and process.loaded and process.exit_code is None
        return process if process and is_up and not process.is_stopping else None

    @contextlib.asynccontextmanager
    async def use(
        self, entry: ModelEntry, tenant: str, *, counts_as_use: bool = True
    ) -> AsyncIterator[ModelProcess]:
        """Yield a model's process, loading it if need be, and keep it running during the block."""
        if self._is_available(entry.name):
            process = self.processes[entry.name]
        else:
            process = await self._wait_for_load(entry, tenant)
        with self.hold(process):
            try:
                yield process
            finally:
                if counts_as_use:
                    process.last_used = time.monotonic()

    @contextlib.contextmanager
    def hold(self, process: ModelProcess) -> Iterator[None]:
        """Count a process as busy during the block."""
        process.num_requests += 1
        try:
            yield
        finally:
            process.num_requests -= 1
            self._notify()

    def retire(self, process: ModelProcess) -> None:
        """Give a process no more requests, and stop it once it has finished those that it has."""
        process.is_retired, process.keep_alive_seconds = True, 0
        self._notify()

    async def unload(self, name: str) -> None:
        """Stop a model's process, once the requests that it has are finished."""
        if name in self._loads and name not in self.processes:
            await asyncio.wait([self._loads[name]])
        if process := self.processes.get(name):
            self.retire(process)
            while self.processes.get(name) is process:
                await self._changed.wait()

    async def stop_expired_processes(self) -> None:
        """Until cancelled, stop each process that has been idle for its `keep_alive_seconds`."""
        while True:
            idle = [each for each in self.processes.values() if self._is_idle(each)]
            for process in idle:
                if process.seconds_until_unload <= 0:
                    self._stop(process)
            waits = [each.seconds_until_unload for each in idle if not each.is_stopping]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min([*waits, _MAX_SLEEP_SECONDS])):
                    await self._changed.wait()

    def close(self) -> None:
        """Stop every process and wait for it. Their requests get 503. Any thread may call this."""
        self._is_closed = True
        if processes := list(self.processes.values()):
            with ThreadPoolExecutor(len(processes)) as threads:
                list(threads.map(ModelProcess.stop_and_wait, processes))

    async def _wait_for_load(self, entry: ModelEntry, tenant: str) -> ModelProcess:
        key = entry.name, tenant
        if self._num_waiting[key] >= entry.load.slots + self._options.max_queue:
            raise queue_full()
        self._num_waiting[key] += 1
        try:
            while True:
                if entry.name not in self._loads:
                    self._loads[entry.name] = self._start_task(self._load(entry))
                # A load goes on if this client leaves, since others may be waiting for it.
                await asyncio.shield(self._loads[entry.name])
                if process := self.serving(entry.name):
                    return process
        finally:
            self._num_waiting[key] -= 1
            self._notify()

    async def _load(self, entry: ModelEntry) -> None:
        try:
            # A process that is on its way out is waited for without the lock, which others need.
            while not self._is_available(entry.name):
                while entry.name in self.processes and not self._is_usable(entry.name):
                    await self._changed.wait()
                async with self._load_lock:
                    if entry.name not in self.processes:
                        return await self._start(entry)
        finally:
            del self._loads[entry.name]

    def _is_usable(self, name: str) -> bool:
        """Whether a model's process is loaded and not retired. It may still be chosen to leave."""
        return bool((process := self.serving(name)) and not process.is_retired)

    def _is_available(self, name: str) -> bool:
        """Whether a model's process takes new requests."""
        return self._is_usable(name) and self.processes[name] is not self._next_to_leave

    async def _start(self, entry: ModelEntry) -> None:
        def on_exit(process: ModelProcess) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._handle_exit, process)

        if self._is_closed:
            raise shutting_down()
        loop = asyncio.get_running_loop()
        logger.info("Loading %s.", entry.name)
        self.exit_codes.pop(entry.name, None)
        process = ModelProcess(entry, self._options, self._keys, on_exit)
        self.processes[entry.name] = process
        self._on_status(entry.name, "loading")
        try:
            await self._make_room(process)
            await process.load(self._untouched_bytes(), self._saved_tenants.get(entry.name, {}))
        except Exception as cause:
            error = shutting_down() if self._is_closed else HttpError.from_exception(cause)
            logger.error("%s could not be loaded. %s", entry.name, error)
            self.exit_codes[entry.name] = 1
            await asyncio.shield(self._stop(process))
            raise error from None
        self._saved_tenants.pop(entry.name, None)
        process.last_used = time.monotonic()
        self._on_status(entry.name, "loaded")
        self._notify()

    async def _make_room(self, new: ModelProcess) -> None:
        """Stop other processes until `new` is within the limits, or is the only one."""
        margin = self._limits.models_memory_margin << 20
        while others := [each for each in self.processes.values() if each is not new]:
            # This is asked even without a free place, so that none leaves for a damaged file.
            fits = await new.fits(self._untouched_bytes() + margin)
            if fits and not 0 < self._limits.models_max < len(self.processes):
                return
            await self._stop_one_of(others)

    async def _stop_one_of(self, processes: list[ModelProcess]) -> None:
        """Stop the least recently used idle process, and wait for one if all are busy."""
        oldest = min(processes, key=lambda each: each.last_used)
        try:
            while all(each in self.processes.values() for each in processes):
                if not any(each.is_stopping for each in processes):
                    if idle := list(filter(self._is_idle, processes)):
                        self._stop(min(idle, key=lambda each: each.last_used))
                    else:  # With a steady stream of requests, none would ever be idle.
                        self._next_to_leave = oldest
                await self._changed.wait()
        finally:
            self._next_to_leave = None

    def _is_idle(self, process: ModelProcess) -> bool:
        """Whether a process has no request, not even one that has waited for it to load."""
        name = process.entry.name
        is_awaited = any(count for key, count in self._num_waiting.items() if key[0] == name)
        is_claimed = is_awaited and name not in self._loads
        return self.serving(name) is process and not process.num_requests and not is_claimed

    def _stop(self, process: ModelProcess) -> "asyncio.Task[None]":
        async def stop() -> None:
            try:
                if tenants := await process.stop():
                    self._saved_tenants[process.entry.name] = tenants
            finally:
                self._forget(process)

        if process.loaded:
            logger.info("Unloading %s.", process.entry.name)
        process.is_stopping = True
        return self._start_task(stop())

    def _handle_exit(self, process: ModelProcess) -> None:
        if process.loaded and not process.is_stopping:
            code = self.exit_codes[process.entry.name] = process.exit_code or 0
            how = f"signal {-code}" if code < 0 else f"status {code}"
            logger.error("The process of %s has ended, with %s.", process.entry.name, how)
            self._forget(process)

    def _forget(self, process: ModelProcess) -> None:
        del self.processes[process.entry.name]
        self._on_status(process.entry.name, "unloaded")
        self._notify()

    def _untouched_bytes(self) -> int:
        return sum(process.untouched_bytes for process in self.processes.values())

    def _notify(self) -> None:
        """Wake everything that waits for a process to become idle or to end."""
        self._changed.set()
        self._changed = asyncio.Event()

    def _start_task(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def finish(task: "asyncio.Task[None]") -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                task.exception()  # It has been logged, and its requests may all have left.

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finish)
        return task
