"""A model split over two RPC workers on loopback, with speculation and without.

    .venv/bin/python -m benchmarks.rpc

The workers hold half of the layers each, and take turns on the same cores. A request turns
speculation off, so both figures come from one loaded model.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from benchmarks.heats import Journal, rate, singly
from paceline import LLM
from paceline.bench.contenders import Contender, Local
from paceline.bench.prompts import bundled_tasks

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@contextmanager
def worker(threads: int) -> Iterator[str]:
    flags = ["--port", "0", "--threads", str(threads), "--device", "cpu", "--json"]
    command = [sys.executable, "-m", "paceline", "rpc-server", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["address"]
        finally:
            process.terminate()


@click.command(help=__doc__)
@click.option("--threads", default=2, help="Of each worker.")
@click.option("--prompts", default=2, help="Of each workload.")
@click.option("--tokens", default=96, help="The most in a reply.")
def main(threads: int, prompts: int, tokens: int) -> None:
    workloads: dict[str, list[str]] = {}
    for task in bundled_tasks():
        workloads.setdefault(task.workload, []).append(task.prompt)
    with ExitStack() as resources:
        workers = [resources.enter_context(worker(threads)) for _ in range(2)]
        llm = resources.enter_context(
            LLM(MODEL, rpc=workers, tensor_split=(1, 1), gpu_layers="all", ctx_size=2048, threads=1)
        )
        journal = Journal(Path(resources.enter_context(tempfile.TemporaryDirectory()), "journal"))
        speculative, drafts = Local(llm), Counter[str]()

        def counting(prompt, settings):
            run = speculative(prompt, settings)
            drafts.update(made=run.stats.draft_tokens, kept=run.stats.draft_accepted_tokens)
            return run

        contenders: dict[str, Contender] = {"plain": Local(llm, spec_type="none"), "spec": counting}
        rows, settings = [], {"max_tokens": tokens, "temperature": 0}
        for name, texts in workloads.items():
            drafts.clear()
            heats = journal.heats(name, lambda _: contenders, singly(texts[:prompts]), **settings)
            rows.append((name, heats, drafts.copy()))
    everything = [heat for _, heats, _ in rows for heat in heats]
    rows.append(("All", everything, sum((drafts for *_, drafts in rows), Counter())))
    print("| Workload | Plain | Speculative | Ratio | Drafts accepted | Same text |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, heats, drafts in rows:
        plain, fast = rate(heats, "plain"), rate(heats, "spec")
        same = sum(heat["plain"]["text"] == heat["spec"]["text"] for heat in heats)
        print(
            f"| {name} | {plain:.1f} | {fast:.1f} | {fast / plain:.2f} "
            f"| {drafts['kept']} of {drafts['made']} | {same} of {len(heats)} |"
        )


if __name__ == "__main__":
    main()
