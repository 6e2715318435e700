"""`paceline models`: list the models that can run without a download."""

import json
from dataclasses import asdict

import click

from paceline.cli.command import Command
from paceline.cli.console import print_table
from paceline.hub import list_models
from paceline.storage import format_size


@click.command(
    cls=Command,
    examples="""
        paceline models
        paceline models --json | jq -r '.[].path'
    """,
)
@click.option(
    "--json", "as_json", is_flag=True, help="Print name, path, size_bytes and origin as JSON."
)
def models(as_json: bool) -> None:
    """List the models on this machine, by the names that `run` takes.

    They include those of Ollama, LM Studio and llama.cpp. `paceline list` does the same.
    """
    cached = list_models()
    if as_json:
        click.echo(json.dumps([asdict(model) for model in cached], default=str))
    elif not cached:
        click.echo("No models are cached; `paceline pull owner/repo` fetches one.", err=True)
    else:
        rows = [("NAME", "SIZE", "ORIGIN")]
        rows += [(model.name, format_size(model.size_bytes), model.origin) for model in cached]
        print_table(rows, left_aligned=(0, 2))
