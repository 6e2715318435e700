"""Mapping a request's reasoning effort to a level that the template knows."""

import re
from collections.abc import Sequence
from typing import Any

from paceline.chat.template import ChatTemplate
from paceline.errors import PacelineError

EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
"""The names under which templates read it."""

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")


def known_efforts(template: ChatTemplate) -> tuple[str, ...]:
    """The levels, and perhaps "none", that the template tells from a level that does not exist."""

    def render(level: str) -> str | None:
        variables: dict[str, Any] = dict.fromkeys(EFFORT_VARIABLES, level)
        question = {"role": "user", "content": "probe-question"}
        try:
            return template.render([question], enable_thinking=True, **variables)
        except PacelineError:
            return None

    if not any(name in template.source for name in EFFORT_VARIABLES):
        return ()
    levels, unknown = ("none", *_LEVELS), render("probe-effort")
    if unknown and "probe-effort" in unknown:  # it prints any level, so only its source can tell
        quoted = re.findall(r"""["'](\w+)["']""", template.source)
        return tuple(level for level in _LEVELS if level in (*_USUAL_LEVELS, *quoted))
    # Where it ignores a level, the model's default applies, which counts as medium.
    return tuple(
        level
        for level in levels
        if render(level) not in (None, unknown) or (unknown and level == "medium")
    )


def nearest_effort(level: str, known: Sequence[str]) -> str:
    """The higher of two that are as near. A level that is not on the usual scale stays as it is."""
    candidates = [each for each in reversed(_LEVELS) if each in known]
    if level not in _LEVELS or not candidates:
        return level
    return min(candidates, key=lambda each: abs(_LEVELS.index(each) - _LEVELS.index(level)))
