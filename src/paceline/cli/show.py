"""`paceline show`: describe a model that is on this machine."""

import json
from typing import Any

import click

from paceline.api.fit import fit
from paceline.cli.command import Command
from paceline.cli.console import print_table
from paceline.cli.loading import add_load_flags, read_load_flags
from paceline.hub import locate_model
from paceline.loader.drafter_plan import find_optional_heads, plan_drafters
from paceline.loader.projectors import find_projector
from paceline.native.params import used_gpus
from paceline.options import LoadOptions
from paceline.storage import format_size


@add_load_flags
@click.command(
    cls=Command,
    examples="""
        paceline show qwen3:8b
        paceline show model.gguf --json | jq .context
    """,
    common="device gpu_layers kernels",
)
@click.argument("arguments", nargs=-1, metavar="MODEL")
@click.option("--json", "as_json", is_flag=True, help="Print the description as a JSON object.")
def show(arguments: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Describe a model that is on this machine.

    Nothing is downloaded, and no weights are read. Whether the model would be exact depends on the
    flags that you would load it with.
    """
    keywords, extra = read_load_flags(arguments, values)
    if extra:
        raise click.UsageError(f"Unexpected argument {extra[0]!r}.")
    facts = _collect_facts(LoadOptions.parse(keywords | {"offline": True}))
    if as_json:
        click.echo(json.dumps(facts, default=str))
    else:
        print_table(_format_facts(facts), left_aligned=(0, 1))


def _collect_facts(options: LoadOptions) -> dict[str, Any]:
    from paceline.loader.summary import ModelSummary  # the other commands start faster without it

    summary = ModelSummary.read(locate_model(options.source, hf_file=options.hf_file))
    files, dialect = summary.files, summary.detect_dialect()
    reason = _predict_inexact_reason(options)
    projector, head = find_projector(files, options), None
    if summary.task == "generation":
        heads = find_optional_heads(options, files, plan_drafters(options, files))
        head = "draft-mtp" if files.has_mtp_layers else next((name for name, _ in heads), None)
    return {
        "path": files.paths[0],
        "architecture": files.architecture,
        "task": summary.task,
        "parameters": summary.parameters,
        "size_bytes": sum(path.stat().st_size for path in files.paths),
        "quantization": summary.quantization,
        "bytes_by_type": summary.bytes_by_type,
        "context": summary.context,
        "template": summary.chat_template is not None,
        "tools": bool(dialect and dialect.calls),
        "thinking": bool(dialect and dialect.reasoning),
        "projector": projector.paths[0] if projector else None,
        "head": head,
        "exact": reason is None,
        "inexact_reason": reason,
    }


def _predict_inexact_reason(options: LoadOptions) -> str | None:
    """Simulate the load, which also raises if libllama cannot load the model."""
    estimate = fit(**options.given())
    if used_gpus(options):
        return "a GPU would compute part of the model"
    return "the stock kernels would be used" if estimate.kernels == "stock" else None


def _format_facts(facts: dict[str, Any]) -> list[tuple[str, str]]:
    from paceline.loader.summary import format_parameters

    def yes_or_no(key: str) -> str:
        return "yes" if facts[key] else "no"

    types = (f"{name} {format_size(size)}" for name, size in facts["bytes_by_type"].items())
    return [
        ("File", str(facts["path"])),
        ("Architecture", f"{facts['architecture']}, for {facts['task']}"),
        ("Parameters", format_parameters(facts["parameters"])),
        ("Size", format_size(facts["size_bytes"])),
        ("Quantization", f"{facts['quantization']} ({', '.join(types)})"),
        ("Context", f"{facts['context']:,} tokens" if facts["context"] else "unknown"),
        ("Chat template", yes_or_no("template")),
        ("Native tool calls", yes_or_no("tools")),
        ("Thinking", yes_or_no("thinking")),
        ("Projector", str(facts["projector"] or "none")),
        ("Trained head", facts["head"] or "none"),
        ("Exact", "yes" if facts["exact"] else f"no: {facts['inexact_reason']}"),
    ]
