"""Racing contenders prompt by prompt, and adding the runs up by workload."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from paceline.bench.contenders import Contender, Run
from paceline.bench.prompts import Task
from paceline.engine.results import Acceptance

PLAIN, SPECULATIVE, DRAFT_MODEL, PEER = "plain", "speculative", "draft model", "peer"
ALL = "all"

Key = TypeVar("Key")


@dataclass(frozen=True)
class Score:
    workload: str
    contender: str
    tokens_per_second: float
    speedup: float
    """Over plain decoding."""
    first_token_seconds: float
    longest_gap_seconds: float
    same_text: float
    """The share of replies that equal plain decoding's."""
    tokens_per_step: float | None
    acceptance_by_position: list[Acceptance]
    acceptance_by_drafter: dict[str, Acceptance]


def race(
    contenders: Mapping[str, Contender],
    tasks: Sequence[Task],
    settings: Mapping[str, Any],
    on_run: Callable[[], object],
) -> list[Score]:
    """A prompt is new to each contender, since a drafter would remember its answer."""
    names = list(contenders)
    heats: list[dict[str, Run]] = []
    for index, task in enumerate(tasks):
        heats.append({})
        for turn in range(len(names)):  # everybody gets to go first
            name = names[(index + turn) % len(names)]
            heats[-1][name] = contenders[name](task.prompt, settings)
            on_run()
    workloads: defaultdict[str, list[dict[str, Run]]] = defaultdict(list)
    for task, heat in zip(tasks, heats, strict=True):
        workloads[task.workload].append(heat)
    groups = [*workloads.items()] if len(workloads) > 1 else []
    return [
        _score(title, name, group) for title, group in [*groups, (ALL, heats)] for name in names
    ]


def decode_rate(runs: Sequence[Run]) -> float:
    seconds = sum(run.decode_seconds for run in runs)
    return sum(run.tokens - 1 for run in runs) / seconds if seconds else 0.0


def _score(workload: str, name: str, heats: Sequence[Mapping[str, Run]]) -> Score:
    runs = [heat[name] for heat in heats]
    stats = [run.stats for run in runs if run.stats]
    steps = sum(each.decode_steps for each in stats)
    plain_rate = decode_rate([heat[PLAIN] for heat in heats])
    by_position = _add_up(enumerate(each.acceptance_by_position) for each in stats)
    return Score(
        workload=workload,
        contender=name,
        tokens_per_second=decode_rate(runs),
        speedup=decode_rate(runs) / plain_rate if plain_rate else 1.0,
        first_token_seconds=statistics.median(run.first_token_seconds for run in runs),
        longest_gap_seconds=max(run.longest_gap_seconds for run in runs),
        same_text=statistics.fmean(heat[name].text == heat[PLAIN].text for heat in heats),
        tokens_per_step=sum(run.tokens for run in runs) / steps if steps else None,
        acceptance_by_position=list(by_position.values()),
        acceptance_by_drafter=_add_up(each.acceptance_by_drafter.items() for each in stats),
    )


def _add_up(tables: Iterable[Iterable[tuple[Key, Acceptance]]]) -> dict[Key, Acceptance]:
    totals: dict[Key, Acceptance] = {}
    for table in tables:
        for key, each in table:
            total = totals.get(key, Acceptance(0, 0))
            totals[key] = Acceptance(total.offered + each.offered, total.accepted + each.accepted)
    return totals
