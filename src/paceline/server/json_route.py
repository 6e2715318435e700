"""Reading a request's body as JSON, within the limits."""

import asyncio
import itertools
import json
import math
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from paceline.server.errors import HttpError, invalid, path_of
from paceline.server.limits import BODY_BYTES, CONTAINERS, NESTING, VALUES

_PARSED_AT_ONCE = 1 << 16  # bytes; a larger body must not hold up the streams


class JsonRoute(APIRoute):
    """Reads the body as JSON whatever its content type says, as llama-server does."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            if not self.body_field:
                return await handle(request)
            data = await _read(request)
            if not data and not self.body_field.field_info.is_required():
                data = b"{}"
            value = (
                _parse(data)
                if len(data) < _PARSED_AT_ONCE
                else await asyncio.to_thread(_parse, data)
            )
            return await handle(_ParsedRequest(request, value))

        return checked


class _ParsedRequest(Request):
    def __init__(self, request: Request, value: Any) -> None:
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._value = value

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Any:
        return self._value


async def _read(request: Request) -> bytes:
    too_large = HttpError(413, f"Invalid body: it has more than {BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(request.app.state.service.options.timeout):
            async for part in request.stream():
                data += part
                if len(data) > BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, "The body did not arrive whole.") from None
    return bytes(data)


def _parse(data: bytes) -> Any:
    if sum(map(data.count, (b",", b"[", b"{"))) > VALUES:
        raise invalid("body", f"it has more than {VALUES:,} commas and brackets")
    try:
        value = json.loads(data)
    except RecursionError:
        raise invalid("body", f"it is nested more than {NESTING} deep") from None
    except ValueError as error:
        raise invalid("body", f"it is not JSON ({error})") from None
    _check(value, [], itertools.count(1))
    return value


def _check(value: Any, location: list[str | int], containers: Iterator[int]) -> None:
    if isinstance(value, dict | list):
        if next(containers) > CONTAINERS:
            raise invalid(path_of(location[:1]), f"it has over {CONTAINERS:,} objects and lists")
        if len(location) >= NESTING:
            raise invalid(path_of(location[:1]), f"it is nested more than {NESTING} deep")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check(key, location, containers)
            _check(item, [*location, key], containers)
    elif isinstance(value, float) and not math.isfinite(value):
        raise invalid(path_of(location), "it is not a finite number")
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(path_of(location), "it has half of a surrogate pair") from None
