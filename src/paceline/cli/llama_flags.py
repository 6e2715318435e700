"""The flags of llama-server that Paceline does not have, which llama_flags.toml lists."""

import os
import tomllib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

import click

from paceline.options.base import SWITCH_WORDS

Verdict = Literal["already", "ignored", "refused"]


class Foreign(NamedTuple):
    spellings: tuple[str, ...]
    values: int
    variable: str | None
    verdict: Verdict
    reason: str


@cache
def foreign_flags() -> list[Foreign]:
    table = tomllib.loads((files("paceline.cli") / "llama_flags.toml").read_text())
    return [
        _parse(line.split(), verdict, group["reason"])
        for verdict in ("already", "ignored", "refused")
        for group in table[verdict]
        for line in group["flags"]
    ]


def _parse(words: list[str], verdict: Verdict, reason: str) -> Foreign:
    spellings = tuple(word for word in words if word.startswith("-"))
    variable = next((f"LLAMA_ARG_{word[1:]}" for word in words if word.startswith("$")), None)
    return Foreign(
        spellings, len(words) - len(spellings) - bool(variable), variable, verdict, reason
    )


def sort_out(args: Sequence[str], takes_value: Mapping[str, int]) -> tuple[list[str], list[str]]:
    """The arguments that are Paceline's own, and warnings about the others. Raises for all the
    refused ones at once."""
    by_spelling = {spelling: flag for flag in foreign_flags() for spelling in flag.spellings}
    rest, own, found = deque(args), [], dict(_from_variables(args))
    while rest and rest[0] != "--":
        word = rest.popleft()
        name, equals, _ = word.partition("=")
        name = name.replace("_", "-")
        if flag := by_spelling.get(name):
            _take(rest, flag.values - bool(equals))
            found[name] = flag
        elif name in ("-fa", "--flash-attn") and not equals and not _starts_with_mode(rest):
            own += [word, "on"]  # as older command lines have it
        else:
            own += [word, *_take(rest, takes_value.get(name, 0) - bool(equals))]
    if refusals := list(_notes(found, "refused")):
        raise click.UsageError(
            "\n  ".join(["These options of llama-server are refused:", *refusals])
        )
    return [*own, *rest], [f"Ignoring {note}" for note in _notes(found, "ignored")]


def _take(words: deque[str], count: int) -> list[str]:
    return [words.popleft() for _ in range(min(count, len(words)))]


def _from_variables(args: Sequence[str]) -> Iterator[tuple[str, Foreign]]:
    words = {word.replace("_", "-") for word in args}
    for flag in foreign_flags():
        if not flag.variable or not (text := os.environ.get(flag.variable)):
            continue
        is_off = (
            not SWITCH_WORDS.get(text.lower(), True)
            or flag.variable.replace("ARG_", "ARG_NO_", 1) in os.environ
            or any(f"--no-{name.lstrip('-')}" in words for name in flag.spellings)
        )
        if flag.values or not is_off:
            yield flag.variable, flag


def _starts_with_mode(rest: Sequence[str]) -> bool:
    return bool(rest) and not rest[0].startswith("-")


def _notes(found: Mapping[str, Foreign], verdict: Verdict) -> Iterator[str]:
    for reason in dict.fromkeys(flag.reason for flag in found.values() if flag.verdict == verdict):
        names = [name for name, flag in found.items() if flag.reason == reason]
        yield f"{', '.join(names)}: {reason}"
