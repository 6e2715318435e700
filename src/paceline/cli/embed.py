"""`paceline embed` and `paceline rerank`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from paceline import LLM
from paceline.cli.flags import Command
from paceline.cli.inputs import STDIN, has_pipe, read_input
from paceline.cli.loading import loads_model, read_load_flags

_file = click.option(
    "-f", "--file", "files", multiple=True, help="Read a text from each line; - is standard input."
)
_truncate = click.option("--truncate", is_flag=True, help="Cut texts that are too long.")


@loads_model
@click.command(cls=Command)
@click.argument("arguments", nargs=-1, metavar="MODEL [TEXT]...")
@_file
@_truncate
@click.option("--dimensions", type=int, help="Keep only the first N values.")
def embed(
    arguments: tuple[str, ...],
    files: tuple[str, ...],
    truncate: bool,
    dimensions: int | None,
    **values: Any,
) -> None:
    """Print each text's embedding, as a line of JSON.

    \b
      paceline embed sentence-transformers/all-MiniLM-L6-v2 "One text" "Another"
      paceline embed model.gguf < sentences.txt > vectors.jsonl
    """
    keywords, words = read_load_flags(arguments, values)
    texts = _texts(words, files)
    keywords["embedding"] = True
    with LLM(**keywords) as llm:
        if keywords.get("pooling") == "none":
            results = llm.embed_tokens(texts, truncate=truncate)
        else:
            results = list(llm.embed(texts, dimensions=dimensions, truncate=truncate))
    for index, (text, rows) in enumerate(zip(texts, results, strict=True)):
        click.echo(json.dumps({"index": index, "text": text, "embedding": rows.tolist()}))


@loads_model
@click.command(cls=Command)
@click.argument("arguments", nargs=-1, metavar="MODEL QUERY [DOCUMENT]...")
@_file
@_truncate
@click.option("--top-n", type=int, help="Print only the best N.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def rerank(
    arguments: tuple[str, ...],
    files: tuple[str, ...],
    truncate: bool,
    top_n: int | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Print documents with their scores, the most relevant to a query first.

    \b
      paceline rerank cross-encoder/ms-marco-MiniLM-L6-v2 "How do I log in?" < answers.txt
    """
    keywords, words = read_load_flags(arguments, values)
    if not words:
        raise click.UsageError("Give a query after the model.")
    documents = _texts(words[1:], files)
    keywords["rerank"] = True
    with LLM(**keywords) as llm:
        ranked = llm.rerank(words[0], documents, top_n=top_n, truncate=truncate)
    if as_json:
        click.echo(json.dumps(list(map(asdict, ranked))))
        return
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for each in ranked:
        click.echo(f"{each.score:.4f}\t{each.document}")


def _texts(given: Sequence[str], files: Sequence[str]) -> list[str]:
    """Those on the command line, then the files' lines that are not blank."""
    if not given and not files and has_pipe():
        files = [STDIN]
    lines = (line for name in files for line in read_input(name).split("\n"))
    if texts := [*given, *filter(str.strip, lines)]:
        return texts
    raise click.UsageError("Give texts as arguments, or one on each line of a file or a pipe.")
