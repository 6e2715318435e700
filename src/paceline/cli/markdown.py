"""Rendering Markdown on a terminal while it streams."""

import itertools
import re
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement, TableElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table

_REFRESHES_PER_SECOND = 10
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.
# Rich would drop HTML, such as the end of `List<String>`, and the URLs of images and references.
_PARSER = MarkdownIt(options_update={"html": False})
_PARSER.enable(["strikethrough", "table"]).disable(["image", "reference"])
_BLOCK_PARSER = MarkdownIt(options_update={"html": False})
_BLOCK_PARSER.enable("table").disable(["inline", "reference"])


class _UnpaddedCodeBlock(CodeBlock):
    """A code block in the terminal's own colours, without a margin that would be copied with it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _FoldedTable(TableElement):
    """A table that breaks a long word over lines, where Rich would cut it short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _ReplyMarkdown(Markdown):
    """Markdown that keeps all of a reply's text, and its line breaks."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _UnpaddedCodeBlock,
        "code_block": _UnpaddedCodeBlock,
        "table_open": _FoldedTable,
    }

    def __init__(self, text: str, style: str) -> None:
        super().__init__("", style=style, hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":
                token.type = "hardbreak"


class MarkdownPrinter:
    """Prints Markdown as it arrives, wrapped at words.

    A block, such as a paragraph or a list, is printed for good once the next has begun. Until then
    it is redrawn, but only as much of it as fits on the screen, so the cost of a token is bounded.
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
        lines = self._console.render_lines(_ReplyMarkdown(text, self._style), pad=False)
        # Rich begins some blocks with an empty line.
        return list(itertools.dropwhile(_is_blank, lines))


def _is_blank(line: list[Segment]) -> bool:
    return all(not segment.text.strip() for segment in line)
