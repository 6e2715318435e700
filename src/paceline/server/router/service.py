"""The router's state, and choosing the model for a request."""

import asyncio
import contextlib
import logging
import time
from typing import Annotated

import fastapi

from paceline.options.server import RouterOptions, ServerOptions
from paceline.server.errors import HttpError, invalid
from paceline.server.router.catalog import Catalog, ModelEntry
from paceline.server.router.pool import ProcessPool
from paceline.server.wire import Json

logger = logging.getLogger(__name__)

_MAX_UNSENT_EVENTS = 1024  # for one client of /models/sse, which then misses the later ones


class RouterService:
    """The state that a router's routes share: its models, their processes and event streams."""

    def __init__(
        self, catalog: Catalog, limits: RouterOptions, options: ServerOptions, keys: list[str]
    ) -> None:
        self.catalog, self.limits, self.options = catalog, limits, options
        self.pool = ProcessPool(limits, options, keys, self._publish_status)
        self.start_time = int(time.time())
        self.is_ready = False
        self.is_draining = False
        self._subscribers: set[asyncio.Queue[Json]] = set()
        self._refresh_lock = asyncio.Lock()

    def load(self) -> None:
        """Download the models that were asked for. Until this has returned, requests get 503."""
        self.catalog.download_wanted_models()
        self.is_ready = True

    def begin_draining(self) -> None:
        self.is_draining = True

    def cancel_requests(self) -> None:
        self.is_draining = True
        self.pool.close()

    def close(self) -> None:
        self.pool.close()

    def check_ready(self) -> None:
        if not self.is_ready:
            raise HttpError(503, "Loading model")

    async def load_startup_models(self) -> None:
        while not self.is_ready:
            await asyncio.sleep(0.05)
        for entry in list(self.catalog.entries.values()):
            if entry.preset.load_on_startup:
                with contextlib.suppress(HttpError):  # the pool has logged it
                    async with self.pool.use(entry, tenant=""):
                        pass

    async def list_entries(self, *, reload: bool = False) -> list[ModelEntry]:
        """Look for models again. `reload` rereads the presets, and unloads what has changed."""
        self.check_ready()
        async with self._refresh_lock:
            await asyncio.to_thread(self.catalog.refresh, reread_presets=reload)
        if reload:
            for name, process in list(self.pool.processes.items()):
                now = self.catalog.entries.get(name)
                if not now or (now.load, now.preset) != (process.entry.load, process.entry.preset):
                    self.pool.retire(process)
            self.publish({"model": "*", "event": "models_reload"})
        return list(self.catalog.entries.values())

    async def find_entry(self, name: object) -> ModelEntry:
        """Find the model that a request names, or raise an error that lists those that exist."""
        self.check_ready()
        if not name or not isinstance(name, str):
            raise invalid("model", f"it should name a model. {self.catalog.describe_choices()}")
        entry = self.catalog.find(name)
        if not entry or not entry.path:  # It may have been pulled since.
            await self.list_entries()
            entry = self.catalog.find(name)
        if not entry:
            choices = self.catalog.describe_choices()
            raise HttpError(404, f"The model {name!r:.200} was not found. {choices}")
        return entry

    def subscribe(self) -> "asyncio.Queue[Json]":
        self._subscribers.add(events := asyncio.Queue[Json](_MAX_UNSENT_EVENTS))
        return events

    def unsubscribe(self, events: "asyncio.Queue[Json]") -> None:
        self._subscribers.remove(events)

    def publish(self, event: Json) -> None:
        for events in self._subscribers:
            with contextlib.suppress(asyncio.QueueFull):
                events.put_nowait(event)

    def _publish_status(self, name: str, status: str) -> None:
        self.publish({"model": name, "event": "model_status", "data": {"status": status}})


async def _get_service(request: fastapi.Request) -> RouterService:
    service: RouterService = request.app.state.service
    return service


RouterDep = Annotated[RouterService, fastapi.Depends(_get_service)]
"""The annotation with which a FastAPI route's parameter receives the `RouterService`."""
