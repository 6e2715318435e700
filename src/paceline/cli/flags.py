"""Turns an option class into click flags, and reads their values and LLAMA_ARG_ variables."""

import json
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import click

from paceline.cli.command import Flag
from paceline.errors import OptionError
from paceline.options import Options
from paceline.options.base import ENV_PREFIX, SWITCH_WORDS, as_sequence, flag_of

_LOGIT_BIAS = re.compile(r"(\d{1,10})([+-](?:inf|\d+(?:\.\d*)?|\.\d+))")
_ESCAPE = re.compile(r"""\\(x[0-7][0-9a-fA-F]|[nrt'"\\])""")
_METAVARS = {int: "N", float: "X", Path: "PATH"}
_TWO_VALUE_METAVARS = {"spec_replace": "TARGET DRAFT", "control_vector_layer_range": "START END"}


class FlagSet:
    """The flags of one option class. As a decorator, it adds them to a click command.

    Their values stay text until the option class validates them.
    """

    def __init__(self, kind: type[Options]) -> None:
        self._kind = kind
        self._topic_of = {
            name: topic
            for topic, names in kind.topics().items()
            for name in names
            if kind.spellings(name).has_flag
        }

    def __call__(self, command: click.Command) -> click.Command:
        command.params += [self._build_flag(name) for name in self._topic_of]
        return command

    def read(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return option keywords from click's `values`, or the environment for flags not given."""
        keywords = {}
        for name in self._topic_of:
            value = self._read_variable(name) if values[name] in (None, ()) else values[name]
            if value is not None:
                keywords[name] = _parse_flag(name, value)
        return keywords

    def _build_flag(self, name: str) -> Flag:
        field, spellings = self._kind.model_fields[name], self._kind.spellings(name)
        aliases = [alias for alias in spellings.aliases if alias.startswith("-")]
        description = field.description
        if default := self._kind.describe_default(name):
            description = f"{description} [default: {default}]"
        build = partial(
            Flag,
            default=None,
            help=description,
            topic=self._topic_of[name],
            env_variable=self._kind.env_variable(name),
        )
        if field.annotation is bool:
            negations = [f" /{flag}" for flag in spellings.negations]  # click's notation
            return build([name, f"{flag_of(name)}/{flag_of(f'no_{name}')}", *aliases, *negations])
        return build(
            [name, flag_of(name), *aliases],
            multiple=typing.get_origin(field.annotation) is tuple or name == "chat_template_kwargs",
            nargs=2 if name in _TWO_VALUE_METAVARS else 1,
            metavar=_TWO_VALUE_METAVARS.get(name) or _metavar(field.annotation),
        )

    def _read_variable(self, name: str) -> str | bool | None:
        variable = self._kind.env_variable(name)
        if variable is None:
            return None
        text = os.environ.get(variable)
        if self._kind.model_fields[name].annotation is not bool:
            return text or None
        if is_negated_in_env(variable):
            return False
        if text and text.lower() not in SWITCH_WORDS:
            raise OptionError(f"{variable} should be true or false, not {text!r}.")
        return SWITCH_WORDS[text.lower()] if text else None


def parse_value(name: str, text: str) -> Any:
    """Read `text` as the value of the request option `name`, in the syntax of its flag."""
    is_repeatable = name in ("stop", "logit_bias", "dry_sequence_breakers")
    return _parse_flag(name, [unescape(text)] if is_repeatable else text)


def _parse_flag(name: str, value: Any) -> Any:
    return _PARSERS[name](value) if name in _PARSERS else value


def is_negated_in_env(variable: str) -> bool:
    """Whether the switch `variable` (LLAMA_ARG_X) is turned off by LLAMA_ARG_NO_X, of any value."""
    return f"{ENV_PREFIX}NO_{variable.removeprefix(ENV_PREFIX)}" in os.environ


def unescape(text: str) -> str:
    r"""Replace the escapes that llama.cpp reads in a flag's value, such as \n and \x41."""
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


def _metavar(annotation: Any) -> str:
    """Return the `--help` placeholder, such as TEXT, for a flag whose type is `annotation`."""
    origin = typing.get_origin(annotation)
    if origin is Literal:
        return "|".join(typing.get_args(annotation))
    if origin is None:
        return _METAVARS.get(annotation, "TEXT")
    return _metavar(typing.get_args(annotation)[0])


def _parse_logit_bias(texts: Iterable[str]) -> list[tuple[int, float]]:
    biases = []
    for text in texts:
        if not (match := _LOGIT_BIAS.fullmatch(text)):
            raise OptionError(
                f"Invalid logit_bias {text!r:.80}: it should be like 15043+1 or 15043-inf."
            )
        biases.append((int(match[1]), float(match[2])))
    return biases


def _parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise OptionError(f"Invalid {name} {text!r:.80}: it is not JSON.") from None


def _merge_json_objects(name: str, texts: str | tuple[str, ...]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for text in as_sequence(texts):
        if not isinstance(value := _parse_json(name, text), dict):
            raise OptionError(f"Invalid {name} {text!r:.80}: it should be a JSON object.")
        merged |= value
    return merged


# The options whose flags have a syntax that their keywords do not.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "spec_replace": lambda pairs: [tuple(map(unescape, pair)) for pair in pairs],
    "logit_bias": _parse_logit_bias,
    "dry_sequence_breakers": lambda texts: [text for text in texts if text != "none"],
    "json_schema": partial(_parse_json, "json_schema"),
    "chat_template_kwargs": partial(_merge_json_objects, "chat_template_kwargs"),
}
