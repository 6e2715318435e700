"""`paceline rm`: delete models that Paceline downloaded or converted."""

import json

import click

from paceline.cli.command import Command
from paceline.hub.removal import find_removable, remove_model
from paceline.storage import format_size


@click.command(cls=Command, examples="paceline rm unsloth/Qwen3-4B-GGUF:Q8_0")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--json", "as_json", is_flag=True, help="Print name, paths and freed_bytes as JSON.")
def rm(names: tuple[str, ...], as_json: bool) -> None:
    """Delete models that Paceline downloaded or converted.

    Your own files, and those of other programs, are never deleted. If any name is refused, nothing
    is deleted.
    """
    removals = list(map(remove_model, dict.fromkeys(map(find_removable, names))))
    if as_json:
        click.echo(json.dumps([removal._asdict() for removal in removals], default=str))
        return
    for removal in removals:
        click.echo(f"Deleted {removal.name}, which freed {format_size(removal.freed_bytes)}.")
