"""Fitting a conversation to what its template can write down.

The template writes whatever it can. What it would refuse or drop is rewritten here.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile, zip_longest
from typing import Any

from paceline.chat.dialect import Dialect
from paceline.chat.formats import HERMES, CallFormat
from paceline.chat.messages import Message
from paceline.errors import PromptError

_NO_RESULT = "[This call has no result.]"
_FIRST_WORDS = "Begin."  # for a template that needs the user to speak first
_NO_WORDS = "\n"  # for a template that refuses an empty message


def ready_for_reply(messages: Sequence[Message]) -> list[Message]:
    """The conversation with an end that a reply can follow or continue.

    Final calls get a note as their result, and final messages of the assistant become one.
    """
    final = list(takewhile(_is_plain_reply, reversed(messages)))
    if final:
        return [*messages[: -len(final)], _joined(final[::-1])]
    return [*messages, *map(_missing_result, messages[-1].get("tool_calls", ()))]


def _is_plain_reply(turn: Message) -> bool:
    return turn["role"] == "assistant" and "tool_calls" not in turn


def fitted(
    messages: Sequence[Message], dialect: Dialect, instructions: str, *, is_continued: bool
) -> list[Message]:
    """The conversation as the template takes it. `instructions` join the system message.

    If its last message `is_continued` by the reply, that one may stay empty.
    """
    turns = list(messages)
    if dialect.alternates or dialect.needs_paired_calls:
        turns = _with_joined_replies(turns)
    turns = [
        turn
        for exchange in _exchanges(turns)
        for turn in _paired(exchange, dialect, ends_transcript=exchange[0] is turns[-1])
    ]
    turns = _in_order(_with_system(turns, instructions), dialect)
    if dialect.needs_content:
        closed = len(turns) - 1 if is_continued else len(turns)
        turns[:closed] = map(_with_content, turns[:closed])
    return [_in_dialect(turn, dialect) for turn in turns]


# Calls and their results


def _with_joined_replies(turns: Sequence[Message]) -> list[Message]:
    """Join the assistant's messages in a row. Its last words stay apart from its calls."""
    joined: list[Message] = []
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        if role != "assistant":
            joined += run
        elif run[-1] is turns[-1] and _is_plain_reply(run[-1]) and _has_calls(run):
            joined += [_joined(run[:-1]), run[-1]]
        else:
            joined.append(_joined(run))
    return joined


def _has_calls(turns: Sequence[Message]) -> bool:
    return any("tool_calls" in turn for turn in turns)


def _exchanges(turns: Sequence[Message]) -> list[list[Message]]:
    """Split the conversation before each message of the assistant."""
    exchanges: list[list[Message]] = []
    for turn in turns:
        if turn["role"] == "assistant" or not exchanges:
            exchanges.append([])
        exchanges[-1].append(turn)
    return exchanges


def _paired(
    exchange: Sequence[Message], dialect: Dialect, *, ends_transcript: bool
) -> Iterator[Message]:
    """An exchange with each call followed by its result, if the template needs that."""
    first = exchange[0]
    calls = first.get("tool_calls", ())
    if not dialect.needs_paired_calls and (dialect.has_parallel_calls or len(calls) < 2):
        yield from exchange
        return
    unanswered = {call["id"] for call in calls}
    results, others = {}, []
    for turn in exchange[1:] if calls else exchange:
        if turn["role"] == "tool" and turn["tool_call_id"] in unanswered:
            unanswered.remove(turn["tool_call_id"])
            results[turn["tool_call_id"]] = turn
        else:
            others.append(_lone_result(turn) if turn["role"] == "tool" else turn)
    answered = () if ends_transcript else calls
    ordered = [results.get(call["id"]) or _missing_result(call) for call in answered]
    if calls and dialect.has_parallel_calls:
        yield from (first, *ordered)
    else:
        for call, result in zip_longest(calls, ordered):
            yield {**first, "tool_calls": [call]}
            yield from [result] if result else []
            first = {"role": "assistant", "content": ""}
    yield from others


def _lone_result(result: Message) -> Message:
    return {"role": "user", "content": f"The result of an earlier call:\n{result['content']}"}


def _missing_result(call: Mapping[str, Any]) -> Message:
    name = call["function"]["name"]
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": _NO_RESULT}


# The order of roles


def _with_system(turns: list[Message], instructions: str) -> list[Message]:
    """The leading system messages and the instructions, as one message."""
    leading = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    added = [{"role": "system", "content": instructions}] if instructions else []
    rules = [*turns[:leading], *added]
    return [_joined(rules), *turns[leading:]] if rules else turns


def _in_order(turns: Sequence[Message], dialect: Dialect) -> list[Message]:
    """Only roles that the template writes, in an order that it takes."""
    runs: list[list[Message]] = []
    was_recast = False
    has_system = dialect.has_system and (dialect.keeps_system or turns[-1]["role"] == "user")
    for given in turns:
        is_written = {
            "system": dialect.has_late_system if runs else has_system,
            "tool": dialect.writes_results,
        }.get(given["role"], True)
        turn = given if is_written else _as_user_text(given)
        role, before = turn["role"], runs[-1][0]["role"] if runs else None
        is_recast = not is_written
        if role == before == "user" and (is_recast or was_recast or dialect.alternates):
            runs[-1].append(turn)
        else:
            if before == "tool" and role == "user" and dialect.needs_answer_to_results:
                runs.append([{"role": "assistant", "content": _NO_WORDS}])
            runs.append([turn])
        was_recast = is_recast
    ordered = list(map(_joined, runs))
    first = 1 if ordered[0]["role"] == "system" else 0
    if dialect.starts_with_user and [turn["role"] for turn in ordered[first:][:1]] != ["user"]:
        ordered.insert(first, {"role": "user", "content": _FIRST_WORDS})
    return ordered


def _as_user_text(turn: Message) -> Message:
    text = turn["content"]
    is_result = turn["role"] == "tool"
    return {
        "role": "user",
        "content": f"<tool_response>\n{text}\n</tool_response>" if is_result else text,
    }


def _joined(turns: Sequence[Message]) -> Message:
    """One message with the texts, the reasoning and the calls of all."""
    if len(turns) == 1:
        return turns[0]
    joined = dict(turns[0])
    for key in ("content", "reasoning_content"):
        if texts := [turn[key] for turn in turns if turn.get(key)]:
            joined[key] = "\n\n".join(texts)
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


# Single messages


def _with_content(turn: Message) -> Message:
    return turn if turn["content"] or "tool_calls" in turn else {**turn, "content": _NO_WORDS}


def _in_dialect(message: Message, dialect: Dialect) -> Message:
    """A message with its ids, its calls and its reasoning in the form that the template reads."""
    turn = dict(message)
    if turn["role"] == "tool":
        turn["tool_call_id"] = _usable_id(turn["tool_call_id"], dialect)
    if turn["role"] != "assistant":
        return turn
    calls = turn.pop("tool_calls", ())
    if calls and dialect.writes_calls:
        turn["tool_calls"] = [_usable_call(call, dialect) for call in calls]
    elif calls:
        turn["content"] = "\n".join(filter(None, [turn["content"], _as_text(calls, dialect)]))
    reasoning = turn.get("reasoning_content") or ""
    if reasoning and dialect.has_inline_reasoning and (thinking := dialect.thinking):
        turn["content"] = thinking.opening + reasoning + thinking.closing + turn["content"]
    elif reasoning and calls and turn["content"] and dialect.refuses_text_with_reasoning:
        # It would write either of them as a thought.
        turn |= {dialect.reasoning_key: f"{reasoning}\n\n{turn['content']}", "content": ""}
    elif reasoning or dialect.needs_reasoning:
        turn[dialect.reasoning_key] = reasoning
    return turn


def _usable_call(call: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    function = call["function"]
    if dialect.needs_text_arguments:
        function = {**function, "arguments": _written(HERMES, function)}
    return {**call, "id": _usable_id(call["id"], dialect), "function": function}


def _as_text(calls: Sequence[Mapping[str, Any]], dialect: Dialect) -> str:
    way = dialect.calls or HERMES
    functions = [call["function"] for call in calls]
    return way.written([(function["name"], _written(way, function)) for function in functions])


def _written(way: CallFormat, function: Mapping[str, Any]) -> str:
    try:
        return way.write_arguments(function["arguments"])
    except (TypeError, ValueError) as error:
        raise PromptError(f"A tool call's arguments are not JSON: {error}.") from None


def _usable_id(given: str, dialect: Dialect) -> str:
    """Mistral's templates take only ids of nine characters."""
    if dialect.needs_short_ids and len(given) != 9:
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given
