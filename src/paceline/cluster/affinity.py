"""Telling which conversation a request belongs to, so that it can go where its cache is."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

_KEYS = ("cache_key", "cacheKey", "prompt_cache_key")
_OPENING = 4096  # characters of a plain prompt, or tokens
NAME_LENGTH = 16  # hexadecimal digits
# The id of a stored response or item: a prefix, 32 random digits, and its conversation's name.
_STORED_ID = re.compile(rf"[a-z]+_[0-9a-f]{{32}}([0-9a-f]{{{NAME_LENGTH}}})")


def conversation_of(body: bytes, session: str | None = None, path: str = "") -> str:
    """A name that all turns of a conversation share, or "" if the body is not one of a turn.

    It comes from the id of a stored response, or else from a key in the body, or else from the
    `session` that the client gave beside it, or else from what the user said first. A system
    prompt would send all users to one replica.
    """
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        fields = {}
    for stored_id in (path.rpartition("/")[2], *_stored_ids(fields)):
        if isinstance(stored_id, str) and (match := _STORED_ID.fullmatch(stored_id)):
            return match[1]
    name = _key(fields.get("extra_params")) or _key(fields) or session or _opening(fields)
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:NAME_LENGTH] if name else ""


def _stored_ids(fields: dict[str, Any]) -> Iterator[Any]:
    yield fields.get("previous_response_id")
    for item in items if isinstance(items := fields.get("input"), list) else ():
        if isinstance(item, dict) and (item.get("type") == "item_reference" or len(item) == 1):
            yield item.get("id")


def _key(fields: Any) -> str | None:
    keys = map(fields.get, _KEYS) if isinstance(fields, dict) else ()
    return next((key for key in keys if key and isinstance(key, str)), None)


def _opening(fields: dict[str, Any]) -> str | None:
    match fields:
        case {"messages": list(turns)} | {"input": list(turns)}:
            said = (turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
            return _text(next(said, {}).get("content"))
        case {"input": str(text)}:
            return text
        case {"prompt": str(prompt) | list(prompt)}:
            return str(prompt[:_OPENING])
    return None


def _text(content: Any) -> str:
    """Without the marks that clients move from turn to turn, such as `cache_control`."""
    if isinstance(content, list):
        content = "".join(
            text
            for part in content
            if isinstance(part, dict) and isinstance(text := part.get("text"), str)
        )
    return content if isinstance(content, str) else ""
