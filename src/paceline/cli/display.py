"""Showing a reply as it comes."""

import itertools
import sys
from collections.abc import Iterator

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from paceline import Canvas, Chunk


def show(chunks: Iterator[Chunk]) -> None:
    """Text goes to stdout, and thinking and the canvas to stderr."""
    was_thinking = False
    for chunk in _without_canvases(chunks):
        if chunk.reasoning or (was_thinking and chunk.text):
            was_thinking = bool(chunk.reasoning)
            click.secho(chunk.reasoning or "\n\n", nl=False, err=True, dim=True)
        sys.stdout.write(chunk.text)
        sys.stdout.flush()


def _without_canvases(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        yield from _draw_canvases(itertools.chain([chunk], chunks)) if chunk.canvas else [chunk]


def _draw_canvases(chunks: Iterator[Chunk]) -> list[Chunk]:
    """On a terminal each replaces the one before. Returns the other chunks, which had to wait."""
    console, held = Console(stderr=True), []
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        for chunk in chunks:
            if not chunk.canvas:
                held.append(chunk)
            elif console.is_terminal:
                live.update(_drawn(chunk.canvas), refresh=True)
            else:
                click.echo(_drawn(chunk.canvas).plain, err=True)
    return held


def _drawn(canvas: Canvas) -> Text:
    pieces = (("_", "dim") if piece is None else piece for piece in canvas.pieces)
    return Text.assemble((f"Step {canvas.step} of {canvas.steps}: ", "bold"), *pieces)
