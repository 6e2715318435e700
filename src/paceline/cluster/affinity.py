"""Telling which conversation a request belongs to, so that it can go where its cache is."""

import hashlib
import json
from typing import Any

_KEYS = ("cache_key", "cacheKey", "prompt_cache_key")
_OPENING = 4096  # characters of a plain prompt, or tokens


def conversation_of(body: bytes, session: str | None = None) -> str:
    """A name that all turns of a conversation share, or "" if the body is not one of a turn.

    It comes from a key in the body, or else from the `session` that the client gave beside it, or
    else from what the user said first. A system prompt would send all users to one replica.
    """
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        fields = {}
    name = _key(fields.get("extra_params")) or _key(fields) or session or _opening(fields)
    return hashlib.sha256(name.encode(errors="replace")).hexdigest() if name else ""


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
