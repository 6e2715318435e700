"""JSON and server-sent events, as they are sent."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

PING = b":\n\n"


def encode(value: Any) -> bytes:
    """In ASCII, since some clients take U+2028 for the end of a line."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def event(data: Any, *, is_named: bool = False) -> bytes:
    name = b"event: %b\n" % data["type"].encode() if is_named else b""
    return b"%bdata: %b\n\n" % (name, data.encode() if isinstance(data, str) else encode(data))


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)
