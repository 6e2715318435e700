"""The Jinja dialect of chat templates, which is the one that transformers defines.

A template comes with a downloaded file, so it runs in a sandbox and cannot change its inputs.
"""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paceline.cancellation import raise_if_cancelled


class RefusalError(Exception):
    """A template has called `raise_exception`."""


def compile_template(source: str) -> Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment.from_string(source)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Ends with its request. Any loop over the messages looks something up, so it polls there."""

    def getitem(self, obj: Any, argument: Any) -> Any:
        raise_if_cancelled()
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        raise_if_cancelled()
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers. It prints only its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    value = list(value) if isinstance(value, Iterator) else value  # what `map` gives
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: object) -> NoReturn:
    raise RefusalError(reason)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
