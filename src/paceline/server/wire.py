"""The wire formats of responses: JSON, server-sent events (SSE) and JSON lines."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

# The content types of streams.
EVENT_STREAM = b"text/event-stream"
JSON_LINES = b"application/x-ndjson"

PING = b":\n\n"
"""An empty SSE comment, which keeps a silent stream's connection open."""


def encode_json(value: Any) -> bytes:
    """Encode a value as compact JSON in ASCII. Some clients would end a line at a raw U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def encode_line(value: Any) -> bytes:
    return encode_json(value) + b"\n"


def encode_event(data: Any, *, is_named: bool = False) -> bytes:
    """Encode one server-sent event. With `is_named`, an `event:` line repeats `data["type"]`.

    A string, such as "[DONE]", is sent as it is, and anything else as JSON.
    """
    name = b"event: %b\n" % data["type"].encode() if is_named else b""
    return b"%bdata: %b\n\n" % (name, data.encode() if isinstance(data, str) else encode_json(data))


class JsonResponse(Response):
    """A JSON response that encodes its body in the constructor, which a worker thread can call."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)
