"""Receives, decompresses and parses request bodies, and notices when a client disconnects."""

import asyncio
import gzip
import io
import itertools
import json
import math
import sys
import zlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from paceline.chat.strings import without_surrogates
from paceline.server.errors import HttpError, format_location, invalid
from paceline.server.limits import (
    MAX_BODY_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
)
from paceline.server.tenant import get_tenant

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Result = TypeVar("Result")

# A body of this size or more is parsed on a thread, so that it does not delay other clients'
# streams. The value is a judgement.
_LARGE_BODY_BYTES = 1 << 16
_CLIENT_CLOSED_REQUEST = 499  # nginx's status; no client is left to receive it
# Each returns at most `limit` bytes, so that a small body cannot fill the memory.
_DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "identity": lambda data, limit: data,
    "gzip": lambda data, limit: gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit),
    "deflate": lambda data, limit: zlib.decompressobj().decompress(data, limit),
    "zstd": lambda data, limit: zstd.ZstdFile(io.BytesIO(data)).read(limit),
}


class JsonRoute(APIRoute):
    """A FastAPI route that limits its JSON body's size, and stops if the client disconnects.

    As in llama-server, the body is parsed as JSON whatever its content type says.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        call_endpoint = super().get_route_handler()
        if not self.body_field:
            return call_endpoint
        body_info = self.body_field.field_info
        adapter: TypeAdapter[Any] = TypeAdapter(body_info.annotation or Any)

        def parse(data: bytes, encoding: str) -> Any:
            if not data and not body_info.is_required():
                return {}
            try:
                return adapter.validate_python(_parse_json(decompress(data, encoding)))
            except ValidationError as error:
                problems = [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
                raise RequestValidationError(problems) from None

        async def parse_and_call(request: Request, data: bytes, encoding: str) -> Response:
            if encoding == "identity" and len(data) < _LARGE_BODY_BYTES:
                body = parse(data, encoding)
            else:
                tenant = await get_tenant(request)
                body = await tenant.run_in_thread(lambda: parse(data, encoding))
            return await call_endpoint(_ParsedRequest(request, body))

        async def handle(request: Request) -> Response:
            encoding = get_content_encoding(request)
            data = await read_body(request, request.app.state.service.options.timeout)
            work = parse_and_call(request, data, encoding)
            response = await run_until_disconnect(work, request.receive)
            return response or Response(status_code=_CLIENT_CLOSED_REQUEST)

        return handle


class _ParsedRequest(Request):
    """A request that hands FastAPI an already validated body, in place of the bytes to parse."""

    def __init__(self, request: Request, value: Any) -> None:
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._value = value

    async def body(self) -> bytes:
        return b"{}"  # FastAPI calls `json` only if this is not empty

    async def json(self) -> Any:
        return self._value


async def run_until_disconnect(
    work: Coroutine[Any, Any, Result], receive: Receive
) -> Result | None:
    """Await `work`, or cancel it and return None if the client disconnects first.

    The request's body must have been read already.
    """

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task = asyncio.create_task(work)
    listener = asyncio.create_task(cancel_on_disconnect())
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
        listener.cancel()
    return None if task.cancelled() else task.result()


async def read_json(request: Request, extract: Callable[[Any], Result]) -> tuple[bytes, Result]:
    """Receive a body to pass on. Return its bytes, and what `extract` takes from its JSON."""
    encoding = get_content_encoding(request)
    data = await read_body(request, request.app.state.service.options.timeout)

    def parse() -> Result:
        return extract(_load_json(decompress(data, encoding)) if data else None)

    is_small = encoding == "identity" and len(data) < _LARGE_BODY_BYTES
    return data, parse() if is_small else await asyncio.to_thread(parse)


async def read_body(request: Request, timeout: float) -> bytes:
    """Receive a request's raw body. Raises 413 if it is too large, and 408 if it is too slow."""
    _check_body_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for part in request.stream():
                data += part
                _check_body_size(len(data))
    except (TimeoutError, ClientDisconnect):
        message = "The whole body did not arrive within the server's --timeout."
        raise HttpError(408, message, {"Connection": "close"}) from None
    return bytes(data)


def get_content_encoding(request: Request) -> str:
    """Return the request's Content-Encoding. Raises 415 for one that `decompress` does not know."""
    encoding = request.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in _DECOMPRESSORS:
        known = ", ".join(_DECOMPRESSORS)
        message = f"Invalid Content-Encoding {encoding!r:.40}: it should be one of {known}."
        raise HttpError(415, message, {"Accept-Encoding": known})
    return encoding


def decompress(data: bytes, encoding: str) -> bytes:
    try:
        data = _DECOMPRESSORS[encoding](data, MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise invalid("body", f"it is not valid {encoding} data ({error})") from None
    _check_body_size(len(data))
    return data


def _check_body_size(size: int) -> None:
    # Starlette's RequestBodyLimitMiddleware does not see the decompressed size, and it replaces
    # our JSON error with plain text.
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"Invalid body: it has more than {MAX_BODY_BYTES >> 20} MiB.")


def _parse_json(data: bytes) -> Any:
    return _sanitize(_load_json(data), [], itertools.count(1))


def _load_json(data: bytes) -> Any:
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise invalid("body", f"it has more than {MAX_JSON_VALUES:,} commas and brackets")
    try:
        return json.loads(data)
    except RecursionError:
        raise invalid("body", f"it is nested more than {MAX_JSON_DEPTH} deep") from None
    except ValueError as error:
        raise invalid("body", f"it is not JSON ({error})") from None


def _sanitize(value: Any, location: list[str | int], containers: Iterator[int]) -> Any:
    """Return a parsed JSON value with each lone surrogate replaced by U+FFFD.

    Raises 400 for a non-finite number, too deep a nesting, or too many objects and lists.
    `location` is the value's path in the body, and `containers` counts the body's objects and
    lists.
    """
    if isinstance(value, str):
        return without_surrogates(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(format_location(location), "it is not a finite number")
    if not isinstance(value, dict | list):
        return value
    if next(containers) > MAX_JSON_CONTAINERS:
        reason = f"it has over {MAX_JSON_CONTAINERS:,} objects and lists"
        raise invalid(format_location(location[:1]), reason)
    if len(location) >= MAX_JSON_DEPTH:
        reason = f"it is nested more than {MAX_JSON_DEPTH} deep"
        raise invalid(format_location(location[:1]), reason)
    if isinstance(value, list):
        return [_sanitize(item, [*location, i], containers) for i, item in enumerate(value)]
    pairs = zip(map(without_surrogates, value), value.values(), strict=True)
    return {key: _sanitize(item, [*location, key], containers) for key, item in pairs}
