"""Reading a preset file: llama-server's INI format, whose keys are `paceline serve`'s flags."""

import configparser
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from paceline.cli.command import Command, Flag
from paceline.cli.llama_flags import foreign_flags
from paceline.errors import OptionError
from paceline.options.base import SWITCH_WORDS
from paceline.textfiles import read_text

logger = logging.getLogger(__name__)

_BEFORE_ANY_SECTION = "\0"
_COMMENT = re.compile(r"\s(;|#(?!})).*")  # but "#}" ends a comment of a Jinja template
_NOT_FLAGS = ("load-on-startup", "stop-timeout", "dedup-cache-models", "version")


def read_sections(path: Path) -> dict[str, dict[str, str]]:
    """Read each section's keys and values. Those before the first section belong to `[*]`."""
    parser = configparser.ConfigParser(
        delimiters="=", interpolation=None, strict=False, default_section="\0\0"
    )
    parser.optionxform = str  # type: ignore[assignment,method-assign]  # keeps the case
    # An indented line would otherwise continue the value before it.
    lines = map(str.strip, read_text(path, error=OptionError).splitlines())
    try:
        parser.read_file([f"[{_BEFORE_ANY_SECTION}]", *(_COMMENT.sub("", line) for line in lines)])
    except configparser.ParsingError as error:
        number, _ = error.errors[0]
        raise OptionError(f"Line {number - 1} of {path} should be KEY = VALUE or [NAME].") from None
    sections = {name.strip(): dict(parser[name]) for name in parser.sections()}
    sections["*"] = sections.pop(_BEFORE_ANY_SECTION) | sections.get("*", {})
    return sections


def parse_section(command: Command, section: Mapping[str, str]) -> dict[str, Any]:
    """Parse a section's keys as flags of `command`, and return the values that it sets."""
    flags = _index_flags(command)
    words = []
    for key, value in section.items():
        if key.replace("_", "-") in _NOT_FLAGS:
            continue
        if not (found := flags.get(key) or flags.get(key.lstrip("-").replace("_", "-"))):
            raise click.UsageError(f"There is no flag --{key}.")
        flag, negation, num_values = found
        if num_values:
            words += [flag, *(value.split() if num_values > 1 else [value])]
        elif is_switched_on(key, value):
            words.append(flag)
        elif negation:
            words.append(negation)
    context = command.make_context("serve", words)
    for warning in context.meta["warnings"]:
        logger.warning("%s", warning)
    return given_values(context)


def given_values(context: click.Context) -> dict[str, Any]:
    """Return the values of the flags that were on a command line."""
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }


def read_seconds(key: str, value: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", value):
        raise click.UsageError(f"{key} should be a number of seconds, not {value!r}.")
    return float(value)


def is_switched_on(key: str, value: str) -> bool:
    if value.lower() not in SWITCH_WORDS:
        raise click.UsageError(f"{key} should be true or false, not {value!r}.")
    return SWITCH_WORDS[value.lower()]


def _index_flags(command: Command) -> dict[str, tuple[str, str | None, int]]:
    """Map each key to its flag, the flag's negation if it has one, and its number of values."""

    def entries() -> Iterator[tuple[object, str, str | None, int]]:
        for other in foreign_flags():
            for flag in other.spellings:
                yield other.variable, flag, None, other.num_values
        for option in command.params:
            if isinstance(option, Flag) and option.expose_value:
                num_values = 0 if option.is_flag else option.nargs
                for flag in option.secondary_opts:
                    yield None, flag, option.opts[0], num_values
                for flag in option.opts:
                    negation = next(iter(option.secondary_opts), None)
                    yield option.env_variable, flag, negation, num_values

    return {
        key: (flag, negation, num_values)
        for variable, flag, negation, num_values in entries()
        for key in (flag.lstrip("-"), variable)
        if isinstance(key, str)
    }
