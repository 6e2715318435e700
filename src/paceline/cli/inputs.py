"""The text that a command is given with -f, or through a pipe."""

import sys
from pathlib import Path

from paceline.errors import PromptError
from paceline.textfiles import decode_text, read_text

STDIN = "-"


def has_pipe() -> bool:
    """Whether standard input is open, and not a terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def read_input(name: str, *, keep_line_ends: bool = False) -> str:
    """The text of a file, or of standard input."""
    if name != STDIN:
        return read_text(Path(name), keep_line_ends=keep_line_ends)
    if sys.stdin is None:
        raise PromptError("Cannot read standard input: it is closed.")
    return decode_text(sys.stdin.buffer.read(), "standard input", keep_line_ends=keep_line_ends)
