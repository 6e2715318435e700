"""Rendering Markdown on a terminal while it streams."""

import itertools
import re

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, SegmentLines

from paceline.cli.markdown_blocks import ReplyMarkdown, create_parser

_REFRESHES_PER_SECOND = 8  # Each takes up to 6 ms from the cores that the model runs on.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.
_BLOCK_PARSER = create_parser().disable("inline")


class MarkdownPrinter:
    """Prints Markdown as it arrives, wrapped at words.

    A block, such as a paragraph or a list, is printed for good once the next has begun. Until then
    it is redrawn, but only as much of it as fits on the screen, which bounds a redraw's cost.
    """

    def __init__(self, *, stderr: bool = False, style: str = "none") -> None:
        self._console = Console(stderr=stderr, highlight=False)
        self._style = style
        self._unfinished = ""
        self._live = Live(
            console=self._console,
            get_renderable=self._preview,
            refresh_per_second=_REFRESHES_PER_SECOND,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()

    def write(self, text: str) -> None:
        self._unfinished += _CONTROL_CODES.sub("", text)
        if "\n" not in text:
            return
        # The last line is left out, since its end can change which block it belongs to.
        lines = self._unfinished.split("\n")
        tokens = _BLOCK_PARSER.parse("\n".join(lines[:-1]))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(starts) > 1:
            self._unfinished = "\n".join(lines[starts[-1] :])
            self._print("\n".join(lines[: starts[-1]]), then_blank_line=True)

    def close(self) -> None:
        rest, self._unfinished = self._unfinished, ""
        self._live.stop()
        self._print(rest)

    def _print(self, text: str, *, then_blank_line: bool = False) -> None:
        lines = [*self._render(text), *([[]] if then_blank_line else [])]
        self._console.print(SegmentLines(lines, new_lines=True), end="")

    def _preview(self) -> SegmentLines:
        width, height = self._console.size
        lines = self._unfinished.split("\n")
        # The first two lines open a code block or a table.
        text = "\n".join(line[-width * height :] for line in lines[:2] + lines[2:][-height:])
        return SegmentLines(self._render(text)[-max(1, height - 2) :], new_lines=True)

    def _render(self, text: str) -> list[list[Segment]]:
        lines = self._console.render_lines(
            ReplyMarkdown(text, self._style, self._console.width), pad=False
        )
        # Rich begins some blocks with an empty line.
        return list(itertools.dropwhile(_is_blank, lines))


def _is_blank(line: list[Segment]) -> bool:
    return all(not segment.text.strip() for segment in line)
