"""Reading a request's body as JSON, within the limits."""

import itertools
import json
import math
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from paceline.chat.strings import without_surrogates
from paceline.server.errors import invalid, path_of
from paceline.server.limits import CONTAINERS, NESTING, VALUES
from paceline.server.receiving import content_encoding, decompress, read_body, unless_client_leaves
from paceline.server.tenant import tenant_of

_PARSED_AT_ONCE = 1 << 16  # bytes; a larger body must not hold up the streams
_CLIENT_LEFT = 499


class JsonRoute(APIRoute):
    """Reads the body as JSON whatever its content type says, as llama-server does.

    The route's work is cancelled if the client leaves.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not self.body_field:
            return handle
        declared = self.body_field.field_info
        adapter: TypeAdapter[Any] = TypeAdapter(declared.annotation or Any)

        def validated(data: bytes, encoding: str) -> Any:
            if not data and not declared.is_required():
                return {}
            try:
                return adapter.validate_python(_parse(decompress(data, encoding)))
            except ValidationError as error:
                problems = [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
                raise RequestValidationError(problems) from None

        async def answer(request: Request, data: bytes, encoding: str) -> Response:
            if encoding == "identity" and len(data) < _PARSED_AT_ONCE:
                body = validated(data, encoding)
            else:
                body = await (await tenant_of(request)).run(lambda: validated(data, encoding))
            return await handle(_ParsedRequest(request, body))

        async def read_and_answer(request: Request) -> Response:
            encoding = content_encoding(request)
            data = await read_body(request, request.app.state.service.options.timeout)
            response = await unless_client_leaves(answer(request, data, encoding), request.receive)
            return response or Response(status_code=_CLIENT_LEFT)

        return read_and_answer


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


def _parse(data: bytes) -> Any:
    if sum(map(data.count, (b",", b"[", b"{"))) > VALUES:
        raise invalid("body", f"it has more than {VALUES:,} commas and brackets")
    try:
        value = json.loads(data)
    except RecursionError:
        raise invalid("body", f"it is nested more than {NESTING} deep") from None
    except ValueError as error:
        raise invalid("body", f"it is not JSON ({error})") from None
    return _checked(value, [], itertools.count(1))


def _checked(value: Any, location: list[str | int], containers: Iterator[int]) -> Any:
    """Check a value against the limits, and return it with U+FFFD for each lone surrogate."""
    if isinstance(value, str):
        return without_surrogates(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(path_of(location), "it is not a finite number")
    if not isinstance(value, dict | list):
        return value
    if next(containers) > CONTAINERS:
        raise invalid(path_of(location[:1]), f"it has over {CONTAINERS:,} objects and lists")
    if len(location) >= NESTING:
        raise invalid(path_of(location[:1]), f"it is nested more than {NESTING} deep")
    if isinstance(value, list):
        return [_checked(item, [*location, i], containers) for i, item in enumerate(value)]
    pairs = zip(map(without_surrogates, value), value.values(), strict=True)
    return {key: _checked(item, [*location, key], containers) for key, item in pairs}
