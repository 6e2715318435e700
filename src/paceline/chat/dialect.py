"""What a chat template can write down, found by trying it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from paceline.chat.arguments.plain import JsonArguments
from paceline.chat.efforts import known_efforts
from paceline.chat.formats import CALL_FORMATS, CallFormat
from paceline.chat.messages import Message
from paceline.chat.parser import Expectation, ReplyParser
from paceline.chat.scanner import loosely
from paceline.chat.schemas import Schema
from paceline.chat.template import ChatTemplate
from paceline.chat.thinking import THINKING, Thinking
from paceline.errors import PacelineError

_QUESTION = {"role": "user", "content": "probe-question"}
_FOLLOW_UP = {"role": "user", "content": "probe-follow-up"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_ADDITION = {"role": "assistant", "content": "probe-addition"}
_RULE = {"role": "system", "content": "probe-rule"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "description": "A."},
        "b": {"type": "array", "description": "B.", "items": {"type": "integer"}},
    },
    "required": ["a"],
}
_CHOICE = {
    **_PARAMETERS,
    "properties": {"a": {"type": "integer", "description": "A.", "enum": [1, 2], "default": 1}},
}
_ARGUMENTS = {"a": "probe value", "b": [1]}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking | None
    efforts: tuple[str, ...]
    """The levels of reasoning effort that it knows."""
    reasoning_key: str
    """Where it looks for an assistant's reasoning."""
    needs_reasoning: bool
    """Whether it refuses an assistant's message without that key."""
    has_inline_reasoning: bool
    """Whether it reads reasoning only from a part of the content, as Ministral's does."""
    refuses_text_with_reasoning: bool
    """Whether a message with calls may have only one of the two, as in Harmony."""

    calls: CallFormat | None
    """The format that its model was trained on. None if there is none, or none that we read."""
    lists_tools: bool
    """Whether it shows the model its tools, without asking for calls that we cannot read."""
    writes_calls: bool
    writes_results: bool
    has_parallel_calls: bool
    needs_short_ids: bool
    needs_text_arguments: bool
    """Whether it takes a call's arguments only as JSON text."""
    needs_text_defaults: bool
    """Whether it fails on a tool with a choice whose default is not a string."""
    needs_typed_content: bool
    """Whether it reads a message's content only as a list of parts."""

    # What it refuses or drops, of the orders in which messages may come.
    has_system: bool
    keeps_system: bool
    """Whether it writes the system message also if the last message is not the user's."""
    has_late_system: bool
    """Whether a system message may follow others, and stays in its place."""
    alternates: bool
    """Whether two messages in a row may not have the same role."""
    starts_with_user: bool
    needs_paired_calls: bool
    """Whether each call must be followed by its result, and each result must follow its call."""
    needs_answer_to_results: bool
    """Whether the user may not speak straight after a tool."""
    needs_content: bool

    @property
    def strictest(self) -> "Dialect":
        """The same, but taking only the order of messages that every template takes."""
        return replace(
            self,
            has_late_system=False,
            alternates=True,
            starts_with_user=True,
            needs_paired_calls=True,
            needs_content=True,
        )

    @classmethod
    def of(cls, template: ChatTemplate) -> "Dialect":
        probe = _Probe(template)
        listing = probe.render(_QUESTION, add_generation_prompt=True)
        signs = f"{template.source}\0{listing}"
        lists_tools = "probe-purpose" in listing
        calls, writes_calls = _call_format(probe, signs, lists_tools)
        if not calls and (writes_calls or not lists_tools):
            lists_tools = writes_calls = False
            probe.tools = []
        call, result = probe.exchange("call00001")
        writes_results = bool(calls or lists_tools) and probe.keeps(_QUESTION, call, result)
        call_first = probe.render(call, result, _QUESTION) if writes_calls else ""
        drops_first_call = bool(call_first) and "probe value" not in call_first
        unpaired = [(call, _FOLLOW_UP), (call, _ANSWER), (result,), (_ANSWER, result)]
        two_calls = probe.render(_QUESTION, *probe.exchange("call00001", "call00002"))
        empty = [{"role": role, "content": ""} for role in ("user", "assistant")]
        thinking = next((way for sign, way in THINKING.items() if sign in signs), None)
        reasoning_key = probe.reasoning_key()
        talkative_call = {**call, **_ANSWER, **dict.fromkeys(_REASONING_KEYS, "probe-thought")}
        return cls(
            thinking=thinking,
            efforts=known_efforts(template),
            reasoning_key=reasoning_key or _REASONING_KEYS[0],
            needs_reasoning=probe.needs_reasoning,
            has_inline_reasoning=not reasoning_key and probe.writes_thinking_part(thinking),
            refuses_text_with_reasoning=(
                writes_calls and not probe.render(_QUESTION, talkative_call, result)
            ),
            calls=calls,
            lists_tools=lists_tools,
            writes_calls=writes_calls,
            writes_results=writes_results,
            has_parallel_calls=not (calls and writes_calls) or _count_calls(calls, two_calls) == 2,
            needs_short_ids=(
                writes_calls and not probe.render(_QUESTION, *probe.exchange("call_of_any_length"))
            ),
            needs_text_arguments=probe.has_text_arguments,
            needs_text_defaults=lists_tools and not _Probe(template, _CHOICE).render(_QUESTION),
            needs_typed_content=bool(template.typed_roles),
            has_system=probe.keeps(_RULE, _QUESTION),
            keeps_system=probe.keeps(_RULE, _QUESTION, _ANSWER),
            has_late_system=probe.keeps(_QUESTION, _ANSWER, _RULE, _FOLLOW_UP),
            alternates=not (
                probe.keeps(_QUESTION, _FOLLOW_UP) and probe.keeps(_QUESTION, _ANSWER, _ADDITION)
            ),
            starts_with_user=not probe.keeps(_ANSWER, _QUESTION) or drops_first_call,
            needs_paired_calls=(
                writes_results and not all(probe.keeps(_QUESTION, *each) for each in unpaired)
            ),
            needs_answer_to_results=(
                writes_results and not probe.keeps(_QUESTION, call, result, _FOLLOW_UP)
            ),
            needs_content=not probe.keeps(*empty, _QUESTION),
        )


def knows_role(template: ChatTemplate, role: str) -> bool:
    """Whether the template writes a message of this role."""
    probe, other = _Probe(template), {"role": role, "content": "probe-other"}
    return probe.keeps(_QUESTION, other) and probe.keeps(_QUESTION, _ANSWER, other)


class _Probe:
    """Renders small conversations. One that the template refuses gives an empty text."""

    def __init__(self, template: ChatTemplate, parameters: Mapping[str, Any] = _PARAMETERS) -> None:
        self._template = template
        function = {"name": "probe_tool", "description": "probe-purpose", "parameters": parameters}
        self.tools = [{"type": "function", "function": function}]
        self.has_text_arguments = self.needs_reasoning = False
        # If it refuses a plain answer, it may want a key for the reasoning, as IFM's does.
        self.needs_reasoning = not self.render(_QUESTION, _ANSWER)

    def render(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        extra = {"reasoning_content": ""} if self.needs_reasoning else {}
        variables: dict[str, Any] = {"tools": self.tools} if self.tools else {}
        try:
            return self._template.render(
                [{**extra, **each} if each["role"] == "assistant" else each for each in messages],
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except PacelineError:
            return ""

    def keeps(self, *messages: Message) -> bool:
        """Whether it writes the contents of all, in their order."""
        text = self.render(*messages)
        places = [text.find(each["content"]) for each in messages if each["content"]]
        return -1 not in places and places == sorted(places)

    def exchange(self, *ids: str) -> list[Message]:
        """A message with a call for each id, and their results."""
        arguments = json.dumps(_ARGUMENTS) if self.has_text_arguments else _ARGUMENTS
        function = {"name": "probe_tool", "arguments": arguments}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        result = {"role": "tool", "name": "probe_tool", "content": "probe-result"}
        return [
            {"role": "assistant", "content": "", "tool_calls": calls},
            *({**result, "tool_call_id": each} for each in ids),
        ]

    def reasoning_key(self) -> str | None:
        call, result = self.exchange("call00001")
        for key in _REASONING_KEYS:
            if "probe-thought" in self.render(_QUESTION, {**call, key: "probe-thought"}, result):
                return key
        return None

    def writes_thinking_part(self, thinking: Thinking | None) -> bool:
        if not thinking or self._template.is_builtin:  # libllama's templates take only text
            return False
        parts = [{"type": "thinking", "thinking": "probe-thought"}]
        text = self.render(_QUESTION, {**_ANSWER, "content": parts})
        return f"{thinking.opening}probe-thought{thinking.closing}" in text


def _call_format(probe: _Probe, signs: str, lists_tools: bool) -> tuple[CallFormat | None, bool]:
    """The format of the template's calls, and whether it writes any, in whatever format."""
    signed = [each for each in CALL_FORMATS if each.sign and _occurs(each.sign, signs)]
    writes_calls = False
    for has_text_arguments in (False, True):
        probe.has_text_arguments = has_text_arguments
        text = probe.render(_QUESTION, *probe.exchange("call00001"))
        writes_calls |= "probe value" in text
        for calls in (*signed, *CALL_FORMATS):
            # We can describe tools that the template drops only where their calls are JSON.
            is_usable = lists_tools or isinstance(calls.arguments, JsonArguments)
            if is_usable and _count_calls(calls, text) == 1:
                return calls, True
    probe.has_text_arguments = False
    return (signed[0] if signed and lists_tools and not writes_calls else None), writes_calls


def _occurs(notation: str, text: str) -> bool:
    return regex.search(loosely(notation), text) is not None


def _count_calls(calls: CallFormat, text: str) -> int:
    text = text.rpartition("probe-question")[2]
    if not any(_occurs(spelling.trigger, text) for spelling in calls.spellings):
        return 0
    tools = {"probe_tool": Schema(_PARAMETERS, _PARAMETERS)}
    parser = ReplyParser(Expectation(calls=calls._replace(variants=()), tools=tools))
    written: Sequence[str] = [part.text for part in parser.feed(text) if part.kind == "arguments"]
    try:
        return sum(json.loads(each) == _ARGUMENTS for each in written)
    except ValueError:
        return 0
