"""The Ray Serve deployments: `Replica`, which runs the server, and `Front`, which routes to it.

Ray's proxy routes by headers alone, before it has read the body. But a conversation is identified
by the body, so `Front` reads that first and then picks the replica.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.cluster.affinity import SESSION_ID_DIGITS, find_session_id
from paceline.cluster.loopback import listen_on_node_address
from paceline.options import LoadOptions, RequestOptions
from paceline.options.server import ServerOptions
from paceline.runtime.factory import open_runtime
from paceline.server import wire
from paceline.server.access import AccessMiddleware
from paceline.server.app import create_app
from paceline.server.errors import HttpError, queue_full
from paceline.server.json_route import decompress, get_content_encoding, read_body
from paceline.server.service import Service

# The entries of an ASGI scope that a replica needs.
_FORWARDED_SCOPE_KEYS = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "query_string",
    "headers",
)
_REPLICA_HEADER = b"x-paceline-replica"
_EVENT_STREAM = (b"content-type", wire.EVENT_STREAM)


class Replica:
    """A Ray deployment that holds one copy of the model and runs the app of `paceline serve`."""

    async def __init__(  # type: ignore[misc]  # Ray awaits it, on the loop of the requests
        self, load: LoadOptions, defaults: RequestOptions, options: ServerOptions, keys: list[str]
    ) -> None:
        listen_on_node_address()
        log = logging.getLogger("paceline")
        log.handlers, log.propagate = logging.getLogger("ray.serve").handlers, False
        log.setLevel(logging.INFO)
        logging.getLogger("paceline.llama").setLevel(logging.CRITICAL)
        self._service = Service(options, lambda: open_runtime(load, defaults))
        self._app = create_app(self._service, keys)
        self._replica_id = serve.get_replica_context().replica_tag.encode()
        await asyncio.to_thread(self._service.load)
        self._watcher = asyncio.create_task(self._service.watch_model())

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Serve one HTTP request, and yield its response's ASGI messages in batches.

        Each batch has all the messages that are ready, since every yield is a transfer through Ray.
        """
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (_REPLICA_HEADER, self._replica_id)]
            outgoing.put_nowait(message)

        async def run() -> None:
            with contextlib.suppress(Exception):  # the app has already sent and logged the error
                await self._app(scope, incoming.get, send)
            outgoing.put_nowait({})  # wakes the loop below, which filters it out

        running = asyncio.create_task(run())
        try:
            while not (running.done() and outgoing.empty()):
                ready = [await outgoing.get()]
                ready += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
                yield list(filter(None, ready))
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
            await asyncio.shield(running)

    def __del__(self) -> None:
        self._service.close()


class Front:
    """A Ray deployment that checks access, and forwards a request to its session's replica.

    Fronts need no shared state: in each, Ray's router hashes a session id to the same replica.
    """

    def __init__(
        self, replicas: DeploymentHandle[Any], options: ServerOptions, keys: list[str]
    ) -> None:
        listen_on_node_address()
        self._replicas = replicas
        self._timeout = options.timeout
        self._app = AccessMiddleware(self._route, options, keys)

    async def __call__(self, request: Request) -> Response:
        return _AppResponse(self._app)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        def identify_session() -> str:
            data = decompress(body, encoding) if body else b""
            return find_session_id(data, request.headers.get("x-session-id"), path)

        request, path = Request(scope, receive), scope["path"]
        try:
            encoding = get_content_encoding(request)
            body = await read_body(request, self._timeout)
            session_id = await asyncio.to_thread(identify_session)
        except HttpError as error:
            await error.to_response(path)(scope, receive, send)
            return
        session_id = session_id or secrets.token_hex(SESSION_ID_DIGITS // 2)
        forwarded_scope = {key: scope[key] for key in _FORWARDED_SCOPE_KEYS}
        forwarded_scope["id_suffix"] = session_id  # for the ids of stored responses
        replica = self._replicas.options(stream=True, session_id=session_id)
        batches = replica.respond.remote(forwarded_scope, body)
        await self._forward_response(batches, scope, receive, send)

    async def _forward_response(
        self, batches: Any, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Send a replica's response to the client, or an error if the replica is full or dies."""
        headers = None
        try:
            async for messages in batches:
                for message in messages:
                    headers = message.get("headers", headers)
                    await send(message)
        except asyncio.CancelledError:  # the client has disconnected
            batches.cancel()
            raise
        except BackPressureError:
            await queue_full().to_response(scope["path"])(scope, receive, send)
        except RayActorError:
            error = HttpError(503, "The replica that had this request has died; try again.")
            if headers is None:
                await error.to_response(scope["path"])(scope, receive, send)
            elif _EVENT_STREAM in headers:
                data = {"type": "error"} | error.to_json(scope["path"])
                event = wire.encode_event(data, is_named=True)
                await send({"type": "http.response.body", "body": event})
            elif (b"content-type", wire.JSON_LINES) in headers:
                line = wire.encode_line(error.to_json(scope["path"]))
                await send({"type": "http.response.body", "body": line})
            else:
                raise


class _AppResponse(Response):
    """A response that runs an ASGI app, since Ray calls whatever response a deployment returns."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
