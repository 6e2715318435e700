"""`paceline bench`: is speculation worth it here, and how close are the kernels to the limits."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.bench.prompts import bundled_tasks, parse_tasks
from paceline.cli.flags import Command
from paceline.cli.loading import loads_model, read_load_flags
from paceline.native.devices import cpu_device
from paceline.options import LoadOptions
from paceline.textfiles import read_text

if TYPE_CHECKING:
    from paceline.bench.report import Report


@loads_model
@click.command(cls=Command)
@click.argument("arguments", nargs=-1, metavar="MODEL")
@click.option("--prompts", type=Path, help="Spec-Bench's JSON lines, or a prompt on each line.")
@click.option(
    "-n", "--max-tokens", type=click.IntRange(2), default=128, help="For each reply. [128]"
)
@click.option("--temperature", "--temp", type=click.FloatRange(0), default=0.0, help="[0]")
@click.option("--peer", metavar="URL", help="Race a running OpenAI-compatible server too.")
@click.option("--only", type=click.Choice(["workloads", "passes"]), help="Measure just this table.")
@click.option(
    "--depth", type=click.IntRange(0), default=256, help="Context before each pass. [256]"
)
@click.option("--rounds", type=click.IntRange(1), default=7, help="Times to repeat each pass. [7]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--plot", type=Path, help="Draw the results into a .png, .svg or .pdf file.")
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
def bench(
    arguments: tuple[str, ...],
    prompts: Path | None,
    max_tokens: int,
    temperature: float,
    peer: str | None,
    only: str | None,
    depth: int,
    rounds: int,
    as_json: bool,
    plot: Path | None,
    force: bool,
    **values: Any,
) -> None:
    """Measure a model on this machine, with and without speculation.

    \b
      paceline bench model.gguf -md small.gguf
      paceline bench model.gguf --prompts mine.txt --peer http://127.0.0.1:8080
      paceline bench model.gguf --only passes --plot passes.png
    """
    # Imported here, so that the other commands start without an HTTP client and tables.
    from paceline.bench.passes import measure_passes
    from paceline.bench.report import Report, advise, measure_workloads
    from paceline.cli import bench_tables

    keywords, extra = read_load_flags(arguments, values)
    if extra:
        raise click.UsageError(f"Unexpected argument {extra[0]!r}; prompts go in --prompts FILE.")
    options = LoadOptions.parse(keywords)
    tasks = bundled_tasks()
    if prompts:
        tasks = parse_tasks(read_text(prompts), str(prompts))
    draw = _prepare_plot(plot, force) if plot else None

    scores, passes = [], None
    if only != "passes":
        settings = {"max_tokens": max_tokens, "temperature": temperature, "seed": 1}
        with bench_tables.progress("Generating") as advance:
            scores = measure_workloads(options, tasks, settings, peer, advance)
    if only != "workloads":
        with bench_tables.progress("Timing passes"):
            passes = measure_passes(options, depth=depth, rounds=rounds)
    cpu = cpu_device().description
    report = Report(cpu, scores, passes, advise(keywords, scores) if scores else None)

    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report)))
    else:
        bench_tables.show(report)
    if draw:
        draw(report)


def _prepare_plot(path: Path, force: bool) -> Callable[["Report"], None]:
    try:
        from paceline.bench.plot import check_target, plot
    except ImportError:
        raise click.UsageError("--plot needs matplotlib: pip install matplotlib.") from None
    check_target(path, force=force)
    return lambda report: plot(report, path, force=force)
