"""Flags and LLAMA_ARG_ variables, made from the option classes."""

import json
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

import click

from paceline.errors import OptionError
from paceline.options import Options
from paceline.options.base import SWITCH_WORDS, flag_of, listed
from paceline.options.suggestions import hint

_PREFIX = "LLAMA_ARG_"
_LOGIT_BIAS = re.compile(r"(\d{1,10})([+-](?:inf|\d+(?:\.\d*)?|\.\d+))")
_METAVARS = {int: "N", float: "X"}
_PAIRS = {"spec_replace": "TARGET DRAFT", "control_vector_layer_range": "START END"}
# The options that name a model, a file or a text to use, as opposed to a setting.
_NAMES_CONTENT = re.compile(r"(model|mmproj|hf|repo|url|file|template|grammar|schema|regex)$")
_KWARGS = "chat_template_kwargs"  # repeated, its objects are merged, as in llama-server
_ESCAPE = re.compile(r"""\\(x[0-7][0-9a-fA-F]|[nrt'"\\])""")


class Command(click.Command):
    """Reads flags as llama.cpp does: `_` is `-` in a long one, and short ones are never bundled.

    A flag that holds one value is refused if it is given two, where click would drop the first.
    """

    last_setting_wins = False
    """Whether to follow llama-server, where a later setting overrides an earlier one. A warning
    then goes to `ctx.meta["warnings"]`. Two models, templates or files are still refused."""

    def takes_value(self, ctx: click.Context) -> dict[str, int]:
        """How many values follow each flag."""
        return {flag: 0 if each.is_flag else each.nargs for flag, each in self._flags(ctx).items()}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args, values_due = list(args), 0
        flags, takes_value = self._flags(ctx), self.takes_value(ctx)
        given: dict[click.Option, list[str]] = {}
        for index, arg in enumerate(args):
            if arg == "--" and not values_due:
                break
            if values_due or not arg.startswith("-") or arg == "-":
                values_due = max(values_due - 1, 0)
                continue
            typed, equals, value = arg.partition("=")
            flag = typed.replace("_", "-")
            if flag not in flags:
                raise _unknown_flag(typed, flags)
            args[index] = flag + equals + value
            values_due = max(takes_value[flag] - bool(equals), 0)
            words = [flag, *([value] if equals else []), *args[index + 1 : index + 1 + values_due]]
            if (option := flags[flag]) in given and not option.multiple:
                self._check_repeat(ctx, option, given[option], words)
            given[option] = words
        return super().parse_args(ctx, args)

    def _flags(self, ctx: click.Context) -> dict[str, click.Option]:
        return {
            flag: param
            for param in self.get_params(ctx)
            if isinstance(param, click.Option)
            for flag in (*param.opts, *param.secondary_opts)
        }

    def _check_repeat(
        self, ctx: click.Context, option: click.Option, earlier: list[str], later: list[str]
    ) -> None:
        """Each list is a flag as it was spelled, and its values."""
        is_reversed = (earlier[0] in option.secondary_opts) != (later[0] in option.secondary_opts)
        if earlier[1:] == later[1:] and not is_reversed:
            return
        if option.name == "hf_token":  # a secret stays out of logs
            earlier, later = [earlier[0], "..."], [later[0], "..."]
        first, second = (f"{' '.join(words)!r:.200}" for words in (earlier, later))
        if not self.last_setting_wins or _NAMES_CONTENT.search(option.name or ""):
            raise click.UsageError(f"Give {first} or {second}, not both.")
        ctx.meta.setdefault("warnings", []).append(f"{second} overrides {first}.")


def _unknown_flag(typed: str, flags: Iterable[str]) -> click.UsageError:
    def keyword(flag: str) -> str:
        return flag.lstrip("-").replace("-", "_")

    known = {keyword(flag): flag for flag in flags}
    return click.UsageError(f"Unknown option {typed!r}{hint(keyword(typed), known)}")


class FlagSet:
    """The flags of one option class. Values stay text until that class checks them."""

    def __init__(self, kind: type[Options]) -> None:
        self._kind = kind
        self._names = [name for name in kind.model_fields if kind.flags(name).has_flag]

    def __call__(self, command: click.Command) -> click.Command:
        command.params += map(self._declare, self._names)
        return command

    def read(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords from click's values and, where a flag was not given, from its variable."""
        keywords = {}
        for name in self._names:
            value = self._from_variable(name) if values[name] in (None, ()) else values[name]
            if value is not None:
                keywords[name] = _READERS[name](value) if name in _READERS else value
        return keywords

    def _declare(self, name: str) -> click.Option:
        field, flags = self._kind.model_fields[name], self._kind.flags(name)
        own, negation = flag_of(name), flag_of(f"no_{name}")
        aliases = [alias for alias in flags.aliases if alias.startswith("-")]
        description = field.description or ""
        if field.annotation is bool:
            negations = [f" /{flag}" for flag in flags.negations]
            switch = [name, f"{own}/{negation}", *aliases, *negations]
            default = "on" if field.default else "off"
            return click.Option(switch, default=None, help=f"{description} [{default}]")
        if field.default not in (None, (), {}, ""):
            shown = ",".join(field.default) if isinstance(field.default, tuple) else field.default
            description += f" [{str(shown).encode('unicode_escape').decode()}]"
        return click.Option(
            [name, own, *aliases],
            default=None,
            multiple=typing.get_origin(field.annotation) is tuple or name == _KWARGS,
            nargs=2 if name in _PAIRS else 1,
            metavar=_PAIRS.get(name) or _metavar(field.annotation),
            help=description,
        )

    def _from_variable(self, name: str) -> Any:
        suffix = self._kind.flags(name).variable
        if not suffix:
            return None
        suffix = name.upper() if suffix is True else suffix
        text = os.environ.get(_PREFIX + suffix)
        if self._kind.model_fields[name].annotation is not bool:
            return text or None
        if f"{_PREFIX}NO_{suffix}" in os.environ:
            return False
        if text and text.lower() not in SWITCH_WORDS:
            raise OptionError(f"{_PREFIX}{suffix} should be true or false, not {text!r}.")
        return SWITCH_WORDS[text.lower()] if text else None


def _metavar(annotation: Any) -> str:
    first = (
        annotation
        if typing.get_origin(annotation) in (None, Literal)
        else typing.get_args(annotation)[0]
    )
    if typing.get_origin(first) is Literal:
        return "|".join(typing.get_args(first))
    return _METAVARS.get(first, "TEXT")


def _read_logit_bias(texts: Iterable[str]) -> list[tuple[int, float]]:
    biases = []
    for text in texts:
        if not (match := _LOGIT_BIAS.fullmatch(text)):
            raise OptionError(
                f"Invalid logit_bias {text!r:.80}: it should be like 15043+1 or 15043-inf."
            )
        biases.append((int(match[1]), float(match[2])))
    return biases


def _read_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise OptionError(f"Invalid {name} {text!r:.80}: it is not JSON.") from None


def _merge_objects(name: str, texts: str | tuple[str, ...]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for text in listed(texts):
        if not isinstance(value := _read_json(name, text), dict):
            raise OptionError(f"Invalid {name} {text!r:.80}: it should be a JSON object.")
        merged |= value
    return merged


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


_READERS: dict[str, Callable[[Any], Any]] = {
    "spec_replace": lambda pairs: [tuple(map(_unescape, pair)) for pair in pairs],
    "logit_bias": _read_logit_bias,
    "dry_sequence_breakers": lambda texts: [text for text in texts if text != "none"],
    "json_schema": partial(_read_json, "json_schema"),
    _KWARGS: partial(_merge_objects, _KWARGS),
}
