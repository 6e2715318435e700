"""A whole benchmark: running it, and what to conclude from it."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from paceline.api.llm import LLM
from paceline.bench.contenders import Contender, Local, Peer
from paceline.bench.passes import PassTable
from paceline.bench.prompts import Task
from paceline.bench.workloads import ALL, DRAFT_MODEL, PEER, PLAIN, SPECULATIVE, Score, race
from paceline.options import LoadOptions
from paceline.options.base import as_flags
from paceline.options.speculation import DRAFT_MODEL_OPTIONS

_NOTICEABLE = 1.05


@dataclass(frozen=True)
class Report:
    cpu: str
    scores: list[Score]
    passes: PassTable | None
    advice: str | None


def measure_workloads(
    options: LoadOptions,
    tasks: Sequence[Task],
    settings: Mapping[str, Any],
    peer: str | None,
    on_progress: Callable[[int], object],
) -> list[Score]:
    """`on_progress` is called after each run, with the number of runs in all."""
    peers = {PEER: Peer(peer)} if peer else {}
    keywords = options.given()
    cheap = [n for n in options.spec_type if not (options.draft_source and n.startswith("draft-"))]
    alone: dict[str, Any] = {**keywords, "spec_type": cheap or ["none"]}
    alone |= dict.fromkeys(DRAFT_MODEL_OPTIONS)
    with ExitStack() as models:
        llm = models.enter_context(LLM(**alone))
        contenders: dict[str, Contender] = {PLAIN: Local(llm, spec_n_max=0)}
        if llm.info.drafters:
            contenders[SPECULATIVE] = Local(llm)
        if options.draft_source:
            contenders[DRAFT_MODEL] = Local(models.enter_context(LLM(**keywords)))
        contenders |= peers
        return race(contenders, tasks, settings, lambda: on_progress(len(tasks) * len(contenders)))


def advise(keywords: Mapping[str, Any], scores: Sequence[Score]) -> str:
    """A verdict, and on its last line the command that follows from it. `keywords` are the load
    options as the command line gave them."""
    speedups = {score.contender: score.speedup for score in scores if score.workload == ALL}
    alone, helped = speedups.get(SPECULATIVE, 1.0), speedups.get(DRAFT_MODEL, 0.0)
    advised = {name: value for name, value in keywords.items() if name not in DRAFT_MODEL_OPTIONS}
    if helped > _NOTICEABLE * max(alone, 1):
        verdict = f"Use the draft model: it makes decoding {helped:.2f} times as fast as plain."
        advised = dict(keywords)
    elif alone * _NOTICEABLE < 1:
        verdict = (
            f"Switch speculation off: it ran at {alone:.2f} times the speed of plain decoding."
        )
        advised["spec_type"] = "none"
    elif helped:
        verdict = f"The draft model adds little here ({helped:.2f}x, and {alone:.2f}x without it)."
        advised.pop("spec_type", None)
    elif SPECULATIVE in speedups:
        verdict = (
            f"Keep these settings ({alone:.2f} times as fast as plain). A small model of the same "
            "family may add more: measure it with --spec-draft-model."
        )
    else:
        verdict = "Speculation is off, so only plain decoding was measured."
    model = [str(advised.pop("model"))] if "model" in advised else []
    advised.pop("hf_token", None)  # not for pasting
    return f"{verdict}\n{shlex.join(['paceline', 'run', *model, *as_flags(advised)])}"
