"""Changing all the strings in a JSON-like value."""

import re
from collections.abc import Callable, Mapping
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which each string, keys included, is changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(k, change): map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def valid_unicode(value: Any) -> Any:
    """A copy with U+FFFD for each lone surrogate, such as a text cut in an emoji ends with."""
    return map_strings(value, without_surrogates)


def without_surrogates(text: str) -> str:
    """Replace lone surrogates with U+FFFD. JavaScript clients may cut an emoji's pair in half."""
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
