"""Rich's Markdown, changed where it would drop or rewrite parts of a reply's text."""

import re
from typing import ClassVar, Self

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, ListItem, Markdown, MarkdownElement, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table

# What looks like markup in a*b, x**2, __init__, C:\*.txt and \(x\).
_LITERAL = re.compile(
    r"(?<=[A-Za-z0-9)])(\*(?=[A-Za-z0-9(])|\*\*(?=\d))|__\w+__|(?<=\b[A-Za-z]):\\\S*|\\[^*_`|#~\n]"
)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_MIN_COLUMN_WIDTH = 6  # with its padding and border


def _keep_literal(state: StateInline, silent: bool) -> bool:
    """An inline rule of markdown-it, which takes a match of `_LITERAL` as plain text."""
    if match := _LITERAL.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else match[0]
        state.pos = match.end()
    return bool(match)


def create_parser(*, has_tables: bool = True) -> MarkdownIt:
    # Rich would drop HTML, as in `List<String>`, and the URLs of images and references.
    parser = MarkdownIt(options_update={"html": False}).disable(["image", "reference"])
    parser.inline.ruler.before("escape", "literal", _keep_literal)
    return parser.enable(["strikethrough", *(["table"] if has_tables else [])])


_PARSER, _PARSER_WITHOUT_TABLES = create_parser(), create_parser(has_tables=False)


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


class _ItemAsWritten(ListItem):
    """A list item with its own number, where Rich would count, and skip a reply such as "42."."""

    _marker: str

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> Self:
        item = cls()
        item._marker = f"{token.info}{token.markup} " if token.info else "• "
        return item

    def render_bullet(self, console: Console, options: ConsoleOptions) -> RenderResult:
        narrower = options.update(width=max(1, options.max_width - len(self._marker)))
        lines = console.render_lines(self.elements, narrower, style=self.style, pad=False)
        for index, line in enumerate(lines or [[]]):
            yield Segment(" " * len(self._marker) if index else self._marker, self.style)
            yield from (*line, Segment.line())

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        return self.render_bullet(console, options)


class ReplyMarkdown(Markdown):
    """Markdown that keeps its line breaks. A table that would lose cells is shown as written."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _UnpaddedCodeBlock,
        "code_block": _UnpaddedCodeBlock,
        "table_open": _FoldedTable,
        "list_item_open": _ItemAsWritten,
    }

    def __init__(self, text: str, style: str, width: int) -> None:
        super().__init__("", style=style, hyperlinks=False)
        self.parsed, lines = _PARSER.parse(text), text.split("\n")
        tables = (each.map for each in self.parsed if each.type == "table_open" and each.map)
        if not all(_fits(lines[start:end], width) for start, end in tables):
            self.parsed = _PARSER_WITHOUT_TABLES.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":
                token.type = "hardbreak"


def _fits(rows: list[str], width: int) -> bool:
    """Whether a table's columns fit in `width`, and no row has more cells than its header."""
    counts = [len(_CELL_BORDER.split(row.strip().strip("|"))) for row in rows]
    return max(counts) <= counts[0] <= width // _MIN_COLUMN_WIDTH
