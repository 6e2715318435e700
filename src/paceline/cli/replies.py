"""Printing a reply while it streams: its text to stdout, and everything else to stderr."""

import contextlib
import itertools
import logging
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import click

from paceline import Chunk, Reply, Stream
from paceline.options import RequestOptions

logger = logging.getLogger(__name__)


class _Printer(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None: ...


class _PlainPrinter:
    """Prints text exactly as it is, and ends its last line."""

    def __init__(self, *, is_reasoning: bool) -> None:
        self._is_reasoning = is_reasoning
        self._is_line_open = False

    def write(self, text: str) -> None:
        if self._is_reasoning:
            click.secho(text, nl=False, err=True, dim=True)
        else:
            sys.stdout.write(text)
            sys.stdout.flush()
        self._is_line_open = not text.endswith("\n")

    def close(self) -> None:
        if self._is_line_open:
            click.echo(err=self._is_reasoning)


def is_constrained(keywords: Mapping[str, Any]) -> bool:
    """Whether request options have a schema or a grammar, so that the reply is not Markdown."""
    return RequestOptions.parse(keywords).constraint_name is not None


def await_reply(stream: Stream, *, is_shown: bool = True, is_markdown: bool = False) -> Reply:
    """Wait for a reply, printing it as it arrives if `is_shown`, and log its statistics."""
    with stream, _cancel_on_interrupt(stream):
        if is_shown:
            _print_chunks(_draw_canvases(stream), is_markdown)
        reply = stream.result()
    if reply.stats.stop_reason == "context":
        logger.warning("The reply stopped because the context is full.")
    logger.info("[%s]", reply.stats)
    return reply


@contextlib.contextmanager
def _cancel_on_interrupt(stream: Stream) -> Iterator[None]:
    """Make Ctrl-C cancel `stream` without raising, so that its reply keeps all the printed text."""
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _print_chunks(chunks: Iterator[Chunk], is_markdown: bool) -> None:
    printable = (chunk for chunk in chunks if chunk.text or chunk.reasoning)
    for is_reasoning, run in itertools.groupby(printable, lambda chunk: bool(chunk.reasoning)):
        with contextlib.closing(_open_printer(is_reasoning, is_markdown)) as printer:
            for chunk in run:
                printer.write(chunk.reasoning or chunk.text)
        if is_reasoning:
            click.echo(err=True)


def _open_printer(is_reasoning: bool, is_markdown: bool) -> _Printer:
    if not is_markdown or not (sys.stderr if is_reasoning else sys.stdout).isatty():
        return _PlainPrinter(is_reasoning=is_reasoning)
    from paceline.cli.markdown import MarkdownPrinter  # a piped reply starts sooner without rich

    return MarkdownPrinter(stderr=is_reasoning, style="dim" if is_reasoning else "none")


def _draw_canvases(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Draw a diffusion model's canvases, and yield the other chunks.

    On a terminal each canvas replaces the one before, so the text has to wait until the end.
    """
    for first in chunks:
        if first.canvas:
            break
        yield first
    else:
        return

    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console, others = Console(stderr=True), []
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        for chunk in itertools.chain([first], chunks):
            if not (canvas := chunk.canvas):
                others.append(chunk)
                continue
            pieces = (("_", "dim") if piece is None else piece for piece in canvas.pieces)
            text = Text.assemble((f"Step {canvas.step} of {canvas.steps}: ", "bold"), *pieces)
            if console.is_terminal:
                live.update(text, refresh=True)
            else:
                click.echo(text.plain, err=True)
    yield from others
