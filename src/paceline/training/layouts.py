"""The layouts in which data sets hold a conversation, each rewritten as OpenAI's messages."""

import json
from collections.abc import Mapping
from typing import Any

from paceline.errors import PromptError

LAYOUTS = (
    '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
)

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def find_messages(record: Mapping[str, Any]) -> object:
    """A record's conversation, not yet checked, or None if it has none of these layouts."""
    messages: Any
    match record:
        case {"messages": given} | {"conversations": given}:  # the second is ShareGPT's
            messages = given
        case {"prompt": prompt, "completion": completion}:
            context = [_unlearned(each) for each in _turns("user", prompt)]
            messages = [*context, *_turns("assistant", completion)]
        case {"instruction": instruction, "output": output}:  # Alpaca
            messages = _alpaca(instruction, record.get("input"), output, record.get("history"))
        case _:
            return None
    if not isinstance(messages, list):
        return messages
    messages = [_renamed(each) if isinstance(each, dict) else each for each in messages]
    has_system = any(isinstance(each, dict) and each.get("role") == "system" for each in messages)
    if record.get("system") and not has_system:
        return [{"role": "system", "content": record["system"]}, *messages]
    return messages


def find_tools(record: Mapping[str, Any]) -> object:
    """A record's tools. ShareGPT's are JSON text."""
    tools = record.get("tools")
    return _parsed(tools or "null", '"tools"') if isinstance(tools, str) else tools


def _turns(role: str, given: object) -> list[Any]:
    """One message with this content, or the messages of a list."""
    return given if isinstance(given, list) else [{"role": role, "content": given}]


def _unlearned(message: object) -> object:
    """Only the completion is learned, not the replies within its prompt."""
    if isinstance(message, dict) and _renamed(message).get("role") == "assistant":
        return message | {"weight": 0}
    return message


def _alpaca(instruction: object, context: object, output: object, history: object) -> list[Any]:
    if not isinstance(instruction, str) or not isinstance(context, str | None):
        raise PromptError('Its "instruction" and "input" must be strings.')
    earlier = history or []
    if not isinstance(earlier, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in earlier
    ):
        raise PromptError('Its "history" must be a list of [prompt, reply] pairs.')
    question = "\n\n".join(filter(None, [instruction, context]))
    return [
        message
        for asked, answered in [*earlier, (question, output)]
        for message in (*_turns("user", asked), *_turns("assistant", answered))
    ]


def _renamed(message: dict[str, Any]) -> dict[str, Any]:
    """A message with OpenAI's keys, role and weight."""
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if (weight := message.get("weight", 1)) in (None, "0", "1"):  # as exported tables have it
        message = message | {"weight": int(weight or 1)}
    if not isinstance(role := message.get("role"), str):
        return message
    role = role.strip().lower()
    if role == "function_call":
        call = _parsed(message.get("content"), "function_call")
        calls = [{"function": each} for each in (call if isinstance(call, list) else [call])]
        return message | {"role": "assistant", "content": "", "tool_calls": calls}
    return message | {"role": _SHAREGPT_ROLES.get(role, role)}


def _parsed(text: Any, name: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise PromptError(f"Its {name} is not JSON.") from None
