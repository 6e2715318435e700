"""Fitting a conversation to what its template can write down."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from paceline.chat.dialect import Dialect
from paceline.chat.formats import HERMES, CallFormat
from paceline.chat.messages import Message
from paceline.chat.scanner import plainly
from paceline.errors import PromptError
from paceline.sampling.grammars import map_schemas


def fitted(messages: Sequence[Message], dialect: Dialect, instructions: str) -> list[Message]:
    """`instructions` join the system message."""
    turns = list(_with_usable_calls(messages, dialect))
    if not dialect.has_parallel_calls:
        turns = list(_with_single_calls(turns))
    leading = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    rules = [*(turn["content"] for turn in turns[:leading]), instructions]
    if leading or instructions:
        first = turns[0] if leading else {"role": "system"}
        turns[:leading] = [{**first, "content": "\n\n".join(filter(None, rules))}]

    result: list[Message] = []
    was_recast = False
    for turn in turns:
        has_place = dialect.has_late_system if result else dialect.has_system
        recast = _as_user_text(turn, dialect, has_place)
        turn = recast or turn
        before = result[-1]["role"] if result and turn["role"] == "user" else None
        if before == "user" and (recast or was_recast or dialect.alternates):
            turn = {**turn, "content": f"{result.pop()['content']}\n\n{turn['content']}"}
        elif before == "tool" and dialect.needs_answer_to_results:
            result.append({"role": "assistant", "content": "\n"})  # an empty one is refused too
        result.append(turn)
        was_recast = recast is not None
    return result


def fitted_tools(definitions: list[dict[str, Any]], dialect: Dialect) -> list[dict[str, Any]]:
    def with_text_default(schema: dict[str, Any]) -> dict[str, Any]:
        if {"enum", "oneOf"} & schema.keys() and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])
        return schema

    if not dialect.calls or not dialect.calls.needs_text_defaults:
        return definitions
    functions = [each["function"] for each in definitions]
    return [
        {
            "type": "function",
            "function": f | {"parameters": map_schemas(f["parameters"], with_text_default)},
        }
        for f in functions
    ]


def tool_instructions(definitions: Sequence[Mapping[str, Any]], calls: CallFormat) -> str:
    """For a template that would not show the model its tools."""
    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in definitions)
    example = _written(calls, "FUNCTION_NAME", '{"PARAMETER": VALUE}')
    return (
        f"You may call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and its arguments like this:\n{example}\n\n"
        "You will be given its result. Once you have what you need, answer the user in plain words."
    )


def _written(calls: CallFormat, name: str, arguments: str) -> str:
    spelling = calls.spellings[0]
    head = plainly(spelling.trigger + spelling.head, name)
    return head + arguments + plainly(spelling.tail + spelling.closing)


def _as_user_text(turn: Message, dialect: Dialect, has_place: bool) -> Message | None:
    if turn["role"] == "system" and not has_place:
        return {"role": "user", "content": turn["content"]}
    if turn["role"] == "tool" and not dialect.calls:
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    return None


def _with_usable_calls(messages: Sequence[Message], dialect: Dialect) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        turn = dict(message)
        if turn["role"] == "tool":
            given_id = str(turn.get("tool_call_id") or "")
            turn["tool_call_id"] = _usable_id(given_id, dialect)
            turn["name"] = turn.get("name") or names.get(given_id, "")
        calls = turn.pop("tool_calls", None) or []
        names |= {call["id"]: call["function"]["name"] for call in calls}
        if calls and dialect.calls:
            turn["tool_calls"] = [{**call, "id": _usable_id(call["id"], dialect)} for call in calls]
        elif calls:
            turn["content"] = "\n".join(filter(None, [turn["content"], *map(_as_text, calls)]))
        # Harmony's template has its own name for reasoning, and refuses it beside other text.
        is_harmony = dialect.thinking and dialect.thinking.has_channels
        if is_harmony and calls and turn.get("reasoning_content") and not turn["content"]:
            turn["thinking"] = turn["reasoning_content"]
        yield turn


def _with_single_calls(turns: Sequence[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    rest = deque(turns)
    while rest:
        turn = rest.popleft()
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        places = {call["id"]: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result["tool_call_id"], len(calls)))
        for call, result in zip_longest(calls, results):
            if call:
                yield {**turn, "tool_calls": [call]}
                turn = {"role": "assistant", "content": ""}
            if result:
                yield result


def _as_text(call: Mapping[str, Any]) -> str:
    try:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise PromptError(f"A tool call's arguments are not JSON: {error}.") from None
    return _written(HERMES, call["function"]["name"], arguments)


def _usable_id(given: str, dialect: Dialect) -> str:
    """Mistral's templates take only ids of nine characters."""
    if dialect.needs_short_ids and len(given) != 9:
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
    return given
