"""Messages and tools in OpenAI's form, into which every protocol translates its own."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

logger = logging.getLogger(__name__)

# A tool's picture stays in an agent's history, so refusing it would end the conversation.
UNSEEN = "[The result has an image or a file here, which this model cannot see.]"
NO_IMAGES = "an image needs a model with a projector (--mmproj), and a user or a tool to give it"
NO_SOURCE = "an image needs base64 data or a URL"
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


def without_billing(messages: Sequence[Any]) -> Iterator[Any]:
    """Claude Code begins its system prompt with a line that is different in every request, after
    which no prefix could be reused."""
    for message in messages:
        match message:
            case {"role": "system", "content": str(text)}:
                message = {**message, "content": _BILLING_LINE.sub("", text)}
            case {"role": "system", "content": [{"text": str(text)} as first, *rest]}:
                text = _BILLING_LINE.sub("", text)
                message = {**message, "content": [{**first, "text": text}] * bool(text) + rest}
        yield message


def add_message(messages: list[dict[str, Any]], message: dict[str, Any]) -> None:
    """Where a protocol has an assistant's turn in several items, they become one message."""
    if not messages or not messages[-1]["role"] == message["role"] == "assistant":
        messages.append(message)
        return
    last = messages[-1]
    for key in ("content", "reasoning_content"):
        if text := message.get(key):
            last[key] = f"{last[key]}\n\n{text}" if last.get(key) else text
    if calls := message.get("tool_calls"):
        last.setdefault("tool_calls", []).extend(calls)


def image_part(source: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": source}}


def joined(parts: Sequence[str | dict[str, Any]], separator: str) -> str | list[Any]:
    """A message's content, which is one text unless it has media."""
    runs: list[Any] = []
    for part in parts:
        if runs and isinstance(runs[-1], str) and isinstance(part, str):
            runs[-1] += separator + part
        else:
            runs.append(part)
    return runs if any(isinstance(run, dict) for run in runs) else "".join(runs)


def function_tool(name: str, description: str, parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call_message(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@lru_cache(maxsize=32)
def warn_of_hosted_tool(kind: str) -> None:
    logger.warning("Tools of the type %.60r run at their provider, and are left out.", kind)
