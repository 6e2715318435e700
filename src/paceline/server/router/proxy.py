"""Forwarding one HTTP request to a model's process, and its response to the client.

This uses h11 on a socket rather than an HTTP client, since every streamed token passes through
here while the model keeps all cores busy. A connection serves one request, so closing it cancels.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import h11
from starlette.types import Scope, Send

from paceline.server import wire
from paceline.server.errors import HttpError
from paceline.server.router.process import ModelProcess

# The router has checked the origin and read the body, and each connection has its own framing.
_DROPPED_REQUEST_HEADERS = {
    *(b"host", b"origin", b"sec-fetch-site", b"connection", b"upgrade", b"expect"),
    *(b"content-length", b"transfer-encoding"),
}
_DROPPED_RESPONSE_HEADERS = {b"connection", b"transfer-encoding", b"date", b"server"}
_READ_BYTES = 1 << 16


class UnreachableError(Exception):
    """A process ended before it got a request, which can therefore go to its successor."""


class Upstream:
    """A model process's response to one request."""

    def __init__(self, process: ModelProcess, reader: asyncio.StreamReader) -> None:
        self._process, self._reader = process, reader
        self.connection = h11.Connection(h11.CLIENT)

    async def read_head(self) -> h11.Response:
        head = await self._next_event()
        assert isinstance(head, h11.Response)
        return head

    async def read_body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next_event(), h11.Data):
            yield bytes(event.data)

    async def _next_event(self) -> object:
        try:
            while (event := self.connection.next_event()) is h11.NEED_DATA:
                self.connection.receive_data(await self._reader.read(_READ_BYTES))
        except (OSError, h11.RemoteProtocolError):
            raise self._process.died() from None
        return event


@contextlib.asynccontextmanager
async def send_request(process: ModelProcess, scope: Scope, body: bytes) -> AsyncIterator[Upstream]:
    """Send the request of an ASGI `scope` to a process. Leaving the block cancels it."""
    try:
        reader, writer = await asyncio.open_unix_connection(process.socket_path)
    except (ConnectionError, FileNotFoundError) as error:
        raise UnreachableError from error
    try:
        upstream = Upstream(process, reader)
        headers = [pair for pair in scope["headers"] if pair[0] not in _DROPPED_REQUEST_HEADERS]
        headers += [(b"host", b"localhost"), (b"content-length", b"%d" % len(body))]
        target = scope["raw_path"] + (b"?" + query if (query := scope["query_string"]) else b"")
        request = h11.Request(method=scope["method"], target=target, headers=headers)
        writer.write(upstream.connection.send(request) + body)
        yield upstream
    finally:
        writer.transport.abort()


async def relay_response(upstream: Upstream, head: h11.Response, path: str, send: Send) -> None:
    """Send a response on as it arrives. If the process dies, a stream ends with an error."""
    headers = [pair for pair in head.headers.raw_items() if _is_relayed(pair[0])]
    start = {"type": "http.response.start", "status": head.status_code, "headers": headers}
    content_type = dict(head.headers).get(b"content-type")
    if content_type not in (wire.EVENT_STREAM, wire.JSON_LINES):
        # The whole body is read first, so that a process that dies meanwhile gives a 503.
        ending = b"".join([part async for part in upstream.read_body()])
        await send(start)
    else:
        await send(start)
        ending = b""
        try:
            async for part in upstream.read_body():
                await send({"type": "http.response.body", "body": part, "more_body": True})
        except HttpError as error:
            ending = _encode_stream_error(error, path, content_type)
    await send({"type": "http.response.body", "body": ending})


def _is_relayed(header: bytes) -> bool:
    return header.lower() not in _DROPPED_RESPONSE_HEADERS


def _encode_stream_error(error: HttpError, path: str, content_type: bytes) -> bytes:
    if content_type == wire.JSON_LINES:
        return wire.encode_line(error.to_json(path))
    is_named = path.endswith(("/responses", "/messages"))
    event = {"type": "error"} | error.to_json(path) if is_named else error.to_json(path)
    return wire.encode_event(event, is_named=is_named)
