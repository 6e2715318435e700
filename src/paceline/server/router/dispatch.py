"""Routing a request to the process of the model that it names."""

import asyncio
import contextlib
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from paceline.options.base import SWITCH_WORDS
from paceline.server.errors import HttpError, invalid
from paceline.server.json_route import read_json, run_until_disconnect
from paceline.server.protocols.ollama.bodies import parse_keep_alive
from paceline.server.protocols.ollama.generation import format_empty_reply
from paceline.server.router.catalog import ModelEntry
from paceline.server.router.proxy import UnreachableError, relay_response, send_request
from paceline.server.router.service import RouterService
from paceline.server.wire import JsonResponse

_OLLAMA_GENERATION = ("/api/chat", "/api/generate")
_OLLAMA_INPUTS = ("messages", "prompt", "suffix", "images")
# Routes that find something by an id, and whose clients therefore name no model.
_ROUTES_BY_ID = ("/responses/{response_id}",)
_MAX_CONNECTS = 2  # to a process that has just ended, and to its successor


class _Routing(NamedTuple):
    """What the router needs to know of a request's body."""

    model: object
    keep_alive_seconds: float | None
    only_unloads: bool


class Dispatcher:
    """The ASGI app of a route that the models' processes serve. `path` lacks any --api-prefix."""

    def __init__(self, service: RouterService, path: str) -> None:
        self._service, self._path = service, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            async with asyncio.timeout(self._service.options.timeout):
                await send(message)

        request = Request(scope, receive)
        body, routing = await read_json(request, self._read_routing)
        with contextlib.suppress(TimeoutError):  # the client has stopped reading
            work = self._respond(request, body, routing, send_with_timeout)
            await run_until_disconnect(work, receive)

    def _read_routing(self, body: Any) -> _Routing:
        fields = body if isinstance(body, dict) else {}
        keep_alive = fields.get("keep_alive") if self._path.startswith("/api/") else None
        try:
            is_given = type(keep_alive) in (int, float, str)
            seconds = parse_keep_alive(keep_alive) if keep_alive is not None and is_given else None
        except ValueError as error:
            raise invalid("keep_alive", str(error)) from None
        has_input = any(map(fields.get, _OLLAMA_INPUTS))
        only_unloads = self._path in _OLLAMA_GENERATION and seconds == 0 and not has_input
        return _Routing(fields.get("model"), seconds, only_unloads)

    async def _respond(self, request: Request, body: bytes, routing: _Routing, send: Send) -> None:
        service, scope = self._service, request.scope
        name = routing.model or request.query_params.get("model")
        if not name and self._path.endswith(_ROUTES_BY_ID):
            return await self._ask_each_model(scope, send)
        entry = await service.find_entry(name)
        if routing.only_unloads:
            await service.pool.unload(entry.name)
            reply = format_empty_reply(str(name), is_chat=self._path == "/api/chat", is_unload=True)
            return await JsonResponse(reply)(scope, request.receive, send)
        check_autoload(service, request, entry)
        for _ in range(_MAX_CONNECTS):
            # Polling a model's state must not keep it loaded.
            is_use = scope["method"] != "GET"
            async with service.pool.use(entry, scope["tenant"], counts_as_use=is_use) as process:
                if routing.keep_alive_seconds is not None and not process.is_retired:
                    process.keep_alive_seconds = routing.keep_alive_seconds
                with contextlib.suppress(UnreachableError):
                    async with send_request(process, scope, body) as upstream:
                        head = await upstream.read_head()
                        return await relay_response(upstream, head, self._path, send)
                service.pool.retire(process)
        raise process.died()

    async def _ask_each_model(self, scope: Scope, send: Send) -> None:
        """Relay the response of the first loaded model that does not answer 404."""
        pool = self._service.pool
        for name in list(pool.processes):
            if not (process := pool.serving(name)):
                continue
            with pool.hold(process), contextlib.suppress(UnreachableError):
                async with send_request(process, scope, b"") as upstream:
                    if (head := await upstream.read_head()).status_code != 404:
                        return await relay_response(upstream, head, self._path, send)
        raise HttpError(404, "No loaded model has this response; to ask another, add ?model=NAME.")


def check_autoload(service: RouterService, request: Request, entry: ModelEntry) -> None:
    """Raise 400 if a model is not loaded, and neither the server nor the request lets it be."""
    asked = SWITCH_WORDS.get(request.query_params.get("autoload", "").lower())
    may_load = service.limits.models_autoload if asked is None else asked
    if not may_load and service.pool.status(entry.name) == "unloaded":
        raise HttpError(400, f"The model {entry.name} is not loaded; POST /models/load loads it.")
