"""Check a conversation, and put it in the one form that templates are written for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from paceline.chat.attachments import Attachment, Attachments
from paceline.errors import PromptError
from paceline.media.formats import NO_VIDEO
from paceline.media.medium import Audio, Image, Medium
from paceline.options.base import is_too_deep

Message: TypeAlias = Mapping[str, Any]
"""A `role` and its `content`, as in OpenAI's chat API. Other keys go to the chat template."""

_DEEPEST_ARGUMENTS = 100  # leaves room for the message around them
VIDEO_PARTS = ("input_video", "video_url", "video")
_MEDIA_PARTS: dict[str, tuple[type[Medium], str]] = {
    "image_url": (Image, "url"),
    "input_audio": (Audio, "data"),
}


def checked_messages(messages: object, attachments: Attachments | None = None) -> list[Message]:
    """Copies of the messages, each with one string as its content. Media become markers in it."""
    if not _is_list(messages):
        raise PromptError(
            "A conversation must be a list of messages such as "
            f'[{{"role": "user", "content": "Hello"}}], not {_kind(messages)}.'
        )
    if not messages:
        raise PromptError("A conversation needs at least one message.")
    attachments = attachments or Attachments(None)
    return [_checked(each, f"messages[{i}]", attachments) for i, each in enumerate(messages)]


def _checked(message: object, where: str, attachments: Attachments) -> Message:
    if not isinstance(message, Mapping):
        raise PromptError(f"{where} must be a dict with a role and content, not {_kind(message)}.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise PromptError(f'{where} needs a role such as "system", "user" or "assistant".')
    if content is None:
        may_be_null = "content" in message and role in ("assistant", "tool")
        if not (may_be_null or message.get("tool_calls") or message.get("reasoning_content")):
            raise PromptError(f"{where} needs content, since it has no tool_calls.")
        content = ""  # Many templates fail on None, or print it.
    elif isinstance(content, Medium):
        content = _joined([content], f"{where}.content", attachments)
    elif _is_list(content):
        content = _joined(content, f"{where}.content", attachments)
    elif not isinstance(content, str):
        raise PromptError(
            f"{where}.content must be a string or a list of parts, not {_kind(content)}."
        )
    checked = {**message, "role": "system" if role == "developer" else role, "content": content}
    if not isinstance(message.get("reasoning_content") or "", str):
        raise PromptError(f"{where}.reasoning_content must be a string.")
    if calls := message.get("tool_calls"):
        if not _is_list(calls):
            raise PromptError(f"{where}.tool_calls must be a list, not {_kind(calls)}.")
        checked["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    if is_too_deep(checked):
        raise PromptError(f"{where} is nested too deeply.")
    return checked


def _call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} if isinstance(call, Mapping):
            usable = {"name": name, "arguments": arguments_object(function.get("arguments"))}
            return {"id": str(call.get("id") or ""), "type": "function", "function": usable}
    raise PromptError(
        f'{where} must have the form {{"function": {{"name": ..., "arguments": ...}}}}.'
    )


def arguments_object(arguments: object) -> Mapping[str, Any]:
    """Templates want an object. A call that was cut short must not end its conversation, so
    what is no object is kept as the value of one."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {}
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError):
        value = arguments
    if isinstance(value, Mapping) and not is_too_deep(value, _DEEPEST_ARGUMENTS):
        return value
    return {"arguments": arguments}


def _joined(parts: Sequence[object], where: str, attachments: Attachments) -> str:
    """As in llama-server, a newline parts two texts, and nothing parts a medium from either."""
    pieces: list[str] = []
    follows_text = False
    for index, given in enumerate(parts):
        part = _part(given, f"{where}[{index}]")
        if isinstance(part, Attachment):
            pieces.append(attachments.marker(part))
        elif part or pieces:
            pieces.append("\n" * follows_text + part)
        follows_text = isinstance(part, str) and bool(pieces)
    return "".join(pieces)


def _part(part: object, where: str) -> str | Attachment:
    match part:
        case Medium():
            return Attachment(type(part), part, where)
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "name": str(name)}:
            return name  # every tool is shown from the start, deferred or not
        case {"type": str(name), **fields} if name in _MEDIA_PARTS:
            kind, key = _MEDIA_PARTS[name]
            if isinstance(source := fields.get(name), Mapping):
                source = source.get(key, source.get("url"))
            if source is None or isinstance(source, int | float | list | dict):
                form = {"type": name, name: {key: "..."}}
                raise PromptError(f"{where} must have the form {json.dumps(form)}.")
            return Attachment(kind, source, where)
        case {"type": str(name)} if name in VIDEO_PARTS:
            raise PromptError(f"{where} has the type {name!r}, but {NO_VIDEO}.")
        case {"type": str(name)} if name != "text":
            raise PromptError(
                f"{where} has the type {name[:40]!r}, but only 'text', 'image_url' and "
                "'input_audio' are read."
            )
    raise PromptError(
        f'{where} must have the form {{"type": "text", "text": "Hello"}}, or be a string, an '
        "Image or an Audio."
    )


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _kind(value: object) -> str:
    return "None" if value is None else type(value).__name__
