"""Watching a text for markers while it is still being written."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

SPACE = r"[ \t\r\n]{0,8}"
SOME_SPACE = r"[ \t\r\n]{1,8}"
NAME = r"[A-Za-z0-9_.:/-]{1,128}"

_NOTATION = {"«": "(?:", "»": ")?", "␣": SOME_SPACE, "{id}": "[A-Za-z0-9_.-]{1,64}"}


def escape(text: str) -> str:
    """In the part of the syntax that our scanner and llguidance have in common."""
    return regex.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def loosely(notation: str, name: str = "") -> str:
    """A regular expression for a marker. White space stands for a little or none and ␣ for a
    little, « » encloses what may be left out, {id} is a call's id, and {name} becomes the
    expression `name`."""
    parts = regex.split(r"(\s+|«|»|␣|\{id\}|\{name\})", notation)
    known = {**_NOTATION, "{name}": name}
    return "".join(SPACE if part.isspace() else known.get(part, escape(part)) for part in parts)


def plainly(notation: str, name: str = "", call_id: str = "") -> str:
    """The usual way to write a marker."""
    required = regex.sub("«.*?»", "", notation, flags=regex.DOTALL)
    return required.replace("␣", "\n").replace("{id}", call_id).replace("{name}", name)


@lru_cache(maxsize=1024)  # a tool's keys may be part of a pattern
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)


class Rule(NamedTuple):
    pattern: str
    act: Callable[[regex.Match[str]], object]
    accepts: Callable[[regex.Match[str]], bool] = lambda match: True


class Scanner:
    """Takes one character at a time, so it cannot matter how the text was cut into chunks. It
    holds characters back for as long as they may yet become a marker. Of two rules that
    could match at one place, the earlier wins."""

    def __init__(self) -> None:
        self._unread: deque[str] = deque()
        self._held = ""
        self._rules: Sequence[Rule] = ()
        self._otherwise: Callable[[str], object] = lambda character: None

    def _expect(self, rules: Sequence[Rule], otherwise: Callable[[str], object]) -> None:
        """`otherwise` gets each character that begins none of the rules' markers."""
        self._rules, self._otherwise = rules, otherwise

    def _scan(self, text: str) -> None:
        self._unread.extend(text)
        while self._unread:
            self._held += self._unread.popleft()
            self._judge()

    def _judge(self, *, may_grow: bool = True) -> None:
        for rule in self._rules:
            match = _compiled(rule.pattern).match(self._held, partial=may_grow)
            if match and match.partial:
                return
            if match and rule.accepts(match):
                self._take(match.end())
                rule.act(match)
                return
        self._otherwise(self._take(1))

    def _take(self, length: int) -> str:
        taken, rest, self._held = self._held[:length], self._held[length:], ""
        self._put_back(rest)
        return taken

    def _put_back(self, text: str) -> None:
        self._unread.extendleft(reversed(text))

    def _flush(self) -> None:
        """No more text will come, so an unfinished marker is none."""
        while self._held:
            self._judge(may_grow=False)
            self._scan("")
