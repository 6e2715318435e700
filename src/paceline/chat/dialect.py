"""What a chat template can write down, found by trying it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paceline.chat.formats import CALL_FORMATS, THINKING, CallFormat, Thinking
from paceline.chat.messages import Message
from paceline.chat.parser import Expectation, ReplyParser
from paceline.chat.schemas import Schema
from paceline.chat.template import ChatTemplate
from paceline.errors import PacelineError

_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_RULE = {"role": "system", "content": "probe-rule"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "description": "A."},
        "b": {"type": "array", "description": "B.", "items": {"type": "integer"}},
    },
    "required": ["a"],
}
_FUNCTION = {"name": "probe_tool", "description": "probe-purpose", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ARGUMENTS = {"a": "x y", "b": [1]}


@dataclass(frozen=True)
class Dialect:
    has_system: bool
    has_late_system: bool
    """Whether a system message may follow others, and stays in its place."""
    alternates: bool
    """Whether it refuses two messages of the user in a row."""
    needs_answer_to_results: bool
    """Whether it refuses a message of the user straight after a tool's."""
    thinking: Thinking | None
    calls: CallFormat | None
    """None unless it writes calls in a format that we read, and writes their results."""
    lists_tools: bool
    has_parallel_calls: bool
    needs_short_ids: bool
    needs_typed_content: bool
    """Whether it reads a message's content only as a list of parts."""

    @classmethod
    def of(cls, template: ChatTemplate) -> "Dialect":
        def render(*messages: Message, **variables: Any) -> str:
            try:
                return template.render(messages, add_generation_prompt=False, **variables)
            except PacelineError:
                return ""

        def exchange(*ids: str) -> str:
            text = render(_QUESTION, *_exchange(ids), tools=_TOOLS)
            return text.rpartition("probe-question")[2] if "probe-result" in text else ""

        single = exchange("call00001")
        calls = next((each for each in CALL_FORMATS if _count_calls(each, single) == 1), None)
        late = render(_QUESTION, _ANSWER, _RULE, _QUESTION)
        return cls(
            has_system="probe-rule" in render(_RULE, _QUESTION),
            has_late_system="probe-rule" in late.partition("probe-answer")[2],
            alternates=not render(_QUESTION, _QUESTION),
            needs_answer_to_results=(
                bool(calls) and not render(_QUESTION, *_exchange(["call00001"]), _QUESTION)
            ),
            thinking=next((way for sign, way in THINKING.items() if sign in template.source), None),
            calls=calls,
            lists_tools="probe-purpose" in render(_QUESTION, tools=_TOOLS),
            has_parallel_calls=(
                not calls or _count_calls(calls, exchange("call00001", "call00002")) == 2
            ),
            needs_short_ids=bool(calls) and not exchange("call_of_another_length"),
            needs_typed_content=bool(template.typed_roles),
        )


def _exchange(ids: Sequence[str]) -> list[Message]:
    function = {"name": "probe_tool", "arguments": _ARGUMENTS}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    result = {"role": "tool", "name": "probe_tool", "content": "probe-result"}
    return [
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({**result, "tool_call_id": each} for each in ids),
    ]


def _count_calls(calls: CallFormat, text: str) -> int:
    tools = {"probe_tool": Schema(_PARAMETERS, _PARAMETERS)}
    parts = ReplyParser(Expectation(calls=calls, tools=tools)).feed(text)
    try:
        return sum(
            json.loads(each.text) == _ARGUMENTS for each in parts if each.kind == "arguments"
        )
    except ValueError:
        return 0
