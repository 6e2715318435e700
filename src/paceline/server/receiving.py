"""Receiving from a client: a request's body, and the news that the client has left."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from paceline.server.errors import HttpError, invalid
from paceline.server.limits import BODY_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Result = TypeVar("Result")

# Each returns at most the given number of bytes, so a small body cannot fill the memory.
_DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "identity": lambda data, most: data,
    "gzip": lambda data, most: gzip.GzipFile(fileobj=io.BytesIO(data)).read(most),
    "deflate": lambda data, most: zlib.decompressobj().decompress(data, most),
    "zstd": lambda data, most: zstd.ZstdFile(io.BytesIO(data)).read(most),
}


async def read_body(request: Request, timeout: float) -> bytes:
    """Read the body as it is sent, within the limits of size and time."""
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for part in request.stream():
                data += part
                _check_size(len(data))
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, "The body did not arrive whole.", {"Connection": "close"}) from None
    return bytes(data)


def content_encoding(request: Request) -> str:
    encoding = request.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in _DECOMPRESSORS:
        known = ", ".join(_DECOMPRESSORS)
        message = f"Invalid Content-Encoding {encoding!r:.40}: it should be one of {known}."
        raise HttpError(415, message, {"Accept-Encoding": known})
    return encoding


def decompress(data: bytes, encoding: str) -> bytes:
    try:
        data = _DECOMPRESSORS[encoding](data, BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise invalid("body", f"it is not valid {encoding} data ({error})") from None
    _check_size(len(data))
    return data


def _check_size(size: int) -> None:
    if size > BODY_BYTES:
        raise HttpError(413, f"Invalid body: it has more than {BODY_BYTES >> 20} MiB.")


async def unless_client_leaves(
    work: Coroutine[Any, Any, Result], receive: Receive
) -> Result | None:
    """Await `work`, or cancel it and return None if the client leaves first.

    The body must have been read.
    """

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working, watching = asyncio.create_task(work), asyncio.create_task(cancel_on_disconnect())
    try:
        await asyncio.wait([working])
    finally:
        working.cancel()
        watching.cancel()
    return None if working.cancelled() else working.result()
