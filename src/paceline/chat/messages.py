"""Check a conversation, and put it in the one form that templates are written for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from paceline.errors import PromptError

Message: TypeAlias = Mapping[str, Any]
"""A `role` and its `content`, as in OpenAI's chat API. Other keys go to the chat template."""


def checked_messages(messages: object) -> list[Message]:
    """Copies of the messages, each with one string as its content."""
    if not _is_list(messages):
        raise PromptError(
            "A conversation must be a list of messages such as "
            f'[{{"role": "user", "content": "Hello"}}], not {_kind(messages)}.'
        )
    if not messages:
        raise PromptError("A conversation needs at least one message.")
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked(message: object, where: str) -> Message:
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
    elif _is_list(content):
        content = "\n".join(
            _text_of(part, f"{where}.content[{index}]") for index, part in enumerate(content)
        )
    elif not isinstance(content, str):
        raise PromptError(
            f"{where}.content must be a string or a list of text parts, not {_kind(content)}."
        )
    checked = {**message, "role": "system" if role == "developer" else role, "content": content}
    if not isinstance(message.get("reasoning_content") or "", str):
        raise PromptError(f"{where}.reasoning_content must be a string.")
    if calls := message.get("tool_calls"):
        if not _is_list(calls):
            raise PromptError(f"{where}.tool_calls must be a list, not {_kind(calls)}.")
        checked["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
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
    return value if isinstance(value, Mapping) else {"arguments": arguments}


def _text_of(part: object, where: str) -> str:
    if isinstance(part, Mapping) and "type" in part:
        if part["type"] == "tool_reference" and isinstance(name := part.get("name"), str):
            return name  # every tool is shown from the start, deferred or not
        if part["type"] != "text":
            raise PromptError(f"{where} has the type {part['type']!r}, but only 'text' is read.")
        if isinstance(text := part.get("text"), str):
            return text
    raise PromptError(f'{where} must have the form {{"type": "text", "text": "Hello"}}.')


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _kind(value: object) -> str:
    return "None" if value is None else type(value).__name__
