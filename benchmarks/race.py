"""Paceline against llama-server at its best setting, and against its own plain decoding.

    ./dev race --prompts question.jsonl [STAGE ...]

It prints the rows of docs/performance.md. What it has measured is kept in a journal, so that it
resumes when run again; delete the journal to start afresh.
"""

import argparse
import hashlib
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import chart
from benchmarks.heats import Heat, Journal, rate, singly
from benchmarks.serving import server
from benchmarks.startup import start_ours, start_peer
from benchmarks.sweep import (
    ATTENTION,
    CONTEXT,
    DRAFT,
    TARGET,
    THREADS,
    SharedReadings,
    Sweep,
    peers,
)
from paceline import LLM, Draft, Drafter, Guess
from paceline.bench.contenders import Contender, Local, Peer
from paceline.bench.prompts import bundled_tasks, parse_tasks
from paceline.options.base import as_flags
from paceline.textfiles import read_text

LONG_PROMPT = 1500  # characters, from which on the peer uses its setting for long prompts
DEEP_CONTEXT = 17_000  # characters: about 4,000 tokens
OPENING = 200  # characters of a prompt: enough to ask something, and quick to read
PAIRS = 9  # on shared cores, one pair's ratio can be off by a quarter

Row = tuple[str, str, str, float]
"""What was measured, our figure, the other figure, and their ratio."""


class Useless(Drafter):
    def propose(self, drafts: Sequence[Draft]) -> list[Guess]:
        return [Guess(1000 + len(draft.tokens) % 1000, 0.9) for draft in drafts]


def ours(resources: ExitStack, quant: str = "Q4_K_M", **options: object) -> Contender:
    """Over HTTP, like the peer, unless it has drafters that only Python can give it."""
    model, options = f"{TARGET}:{quant}", options | {"cache_ram": 0}
    if "drafters" in options:
        llm = LLM(model, threads=THREADS, ctx_size=CONTEXT, **options)
        return Local(resources.enter_context(llm))
    url, _ = resources.enter_context(server(model, *as_flags(options), ctx_size=CONTEXT))
    return Peer(url)


def asking(contender: Contender, **fields: object) -> Contender:
    return lambda prompt, settings: contender(prompt, {**settings, **fields})


def row(title: str, heats: Sequence[Heat], name: str, *others: str, kind: str = "decode") -> Row:
    """Against whichever of the others did best."""
    other = max(others, key=lambda each: rate(heats, each, kind))
    mine, theirs = rate(heats, name, kind), rate(heats, other, kind)
    return title, f"{mine:.1f}", f"{theirs:.1f} ({other})", mine / theirs


class Race:
    def __init__(self, prompts: Sequence[str], journal: Journal, readings: SharedReadings) -> None:
        self._journal = journal
        self._readings = readings
        # Spec-Bench lists its six kinds of work one after another, in equal numbers.
        sixth = len(prompts) // 6
        self._reported = [prompts[k * sixth + sixth * i // 3] for i in (1, 2) for k in range(6)]
        self._by_length = sorted(self._reported, key=len)
        others = [prompt for prompt in prompts if prompt not in self._reported]
        long_prompt = min(others, key=lambda prompt: abs(len(prompt) - LONG_PROMPT))
        self._best = Sweep(prompts[::sixth][:6], long_prompt, journal, readings)
        self._deep = "\n\n".join(sorted(prompts, key=len, reverse=True))[:DEEP_CONTEXT]
        # Prompts of one pattern would have like answers, which the drafters remember.
        self._varied = [each[:OPENING] for each in random.Random(0).sample(prompts, len(prompts))]

    def _decode(
        self,
        label: str,
        prompts: Sequence[str],
        rivals: dict[str, tuple[str, str]],
        quant: str = "Q4_K_M",
        **request: float,
    ) -> Iterator[Row]:
        """Each rival has a setting for short prompts, and one for long."""

        def enter(resources: ExitStack) -> dict[str, Contender]:
            settings = [setting for pair in rivals.values() for setting in pair]
            servers = self._readings.peers(resources, *settings, quant=quant)

            def by_length(short: str, long: str) -> Contender:
                return lambda prompt, request: servers[
                    short if len(prompt) < LONG_PROMPT else long
                ](prompt, request)

            alone = asking(ours(resources, quant), cache_prompt=True)
            return {
                # These two read a prompt once between them, which no decode time includes.
                "plain": asking(alone, spec_n_max=0),
                "alone": alone,
                "drafted": ours(resources, quant, spec_draft_model=DRAFT),
                **{name: by_length(*pair) for name, pair in rivals.items()},
            }

        heats = self._journal.heats(f"decode{label}", enter, singly(prompts), **request)
        for heat in heats:
            assert heat["plain"]["text"] == heat["alone"]["text"] == heat["drafted"]["text"]
        yield row(f"Decode, draft model{label}", heats, "drafted", *rivals)
        yield row(f"Decode, no draft model{label}", heats, "alone", *rivals)
        yield row(f"Decode, draft model, against plain{label}", heats, "drafted", "plain")
        if not label:
            yield row("Decode, no draft model, against plain", heats, "alone", "plain")

    def decode(self) -> Iterator[Row]:
        rivals = {"peer": (self._best.short.overall, self._best.long.overall)}
        return self._decode("", self._reported, rivals, max_tokens=256, temperature=0)

    def _variation(self, label: str, quant: str, temperature: float) -> Iterator[Row]:
        """Whether the peer's drafts pay changes with the type and the temperature, so all run."""
        short, long = self._best.short, self._best.long
        sampling = " --spec-draft-sampling probabilistic" if temperature else ""
        rivals = {
            "peer": (short.overall, long.overall),
            "plain peer": (short.plain, long.plain),
            "drafting peer": (short.drafting + sampling, long.drafting + sampling),
        }
        label, prompts = f", {label}, 4 prompts", self._by_length[::3]
        return self._decode(label, prompts, rivals, quant, max_tokens=96, temperature=temperature)

    def sampled(self) -> Iterator[Row]:
        return self._variation("temperature 0.8", "Q4_K_M", 0.8)

    def eight_bits(self) -> Iterator[Row]:
        return self._variation("Q8_0", "Q8_0", 0)

    def editing(self) -> Iterator[Row]:
        def enter(resources: ExitStack) -> dict[str, Contender]:
            alone = ours(resources)
            return {"plain": asking(alone, spec_n_max=0), "alone": alone}

        prompts = [task.prompt for task in bundled_tasks() if task.workload == "code-editing"]
        heats = self._journal.heats(
            "editing", enter, singly(prompts), max_tokens=256, temperature=0
        )
        yield row("Code editing, no draft model, against plain", heats, "alone", "plain")

    def _against(
        self,
        title: str,
        settings: Sequence[str],
        groups: Sequence[Sequence[str]],
        tokens: int,
        rivals: Callable[..., dict[str, Contender]] = peers,
    ) -> list[Heat]:
        def enter(resources: ExitStack) -> dict[str, Contender]:
            return {
                "ours": ours(resources, spec_draft_model=DRAFT),
                **rivals(resources, *settings),
            }

        return self._journal.heats(title, enter, groups, max_tokens=tokens, temperature=0)

    def reading(self) -> Iterator[Row]:
        heats = self._against("reading", ATTENTION, singly(self._by_length[:-4:-1]), 1)
        yield row("Prompt reading", heats, "ours", *ATTENTION, kind="prompt")

    def concurrent(self) -> Iterator[Row]:
        settings = [*ATTENTION, self._best.short.overall]
        groups = [self._by_length[:8:2], self._by_length[1:8:2]]
        heats = self._against("concurrent", settings, groups, 96)
        yield row("Four concurrent requests, total", heats, "ours", *settings, kind="total")

    def long(self) -> Iterator[Row]:
        settings = [*ATTENTION, self._best.long.overall]
        prompt = f"{self._deep}\n\nRetell all this at length."
        heats = self._against("long", settings, [[prompt]], 96, self._readings.peers)
        yield row(f"Decode at {heats[0]['ours']['prompt_tokens']} tokens", heats, "ours", *settings)

    def worst(self) -> Iterator[Row]:
        drafted = {"spec_draft_model": DRAFT}
        cases = {
            "temperature 1.5": (drafted, 1, 1.5),
            "a useless drafter": ({"drafters": [Useless()], "spec_type": "none"}, 1, 0),
            "the target as its own drafter": ({"spec_draft_model": f"{TARGET}:Q4_K_M"}, 1, 0),
            "4 concurrent": (drafted, 4, 0),
            "8 concurrent": (drafted | {"parallel": 8}, 8, 0),
        }

        def enter(options: dict[str, object], resources: ExitStack) -> dict[str, Contender]:
            default = ours(resources, **options)
            return {"plain": asking(default, spec_n_max=0), "default": default}

        for title, (options, width, temperature) in cases.items():
            pairs = min(PAIRS, len(self._varied) // width)
            groups = [self._varied[i * width : (i + 1) * width] for i in range(pairs)]
            settings = {"max_tokens": 64 if width == 1 else 32, "temperature": temperature}
            heats = self._journal.heats(title, partial(enter, options), groups, **settings)
            rows = [row(f"Against plain: {title}", [heat], "default", "plain") for heat in heats]
            yield sorted(rows, key=lambda each: each[-1])[(pairs - 1) // 2]

    def start(self) -> Iterator[Row]:
        setting = f"{self._best.short.plain} --spec-type draft-simple -md DRAFT"
        pairs = [
            self._journal.remember(f"start: {i + 1}", lambda: [start_ours(), start_peer(setting)])
            for i in range(PAIRS)
        ]
        for index, title in enumerate(["Seconds to the first token", "Peak memory, MiB"]):
            mine, theirs = (
                statistics.median(pair[side][index] for pair in pairs) for side in (0, 1)
            )
            yield title, f"{mine:.1f}", f"{theirs:.1f} ({setting})", mine / theirs


STAGES = (
    "decode",
    "editing",
    "reading",
    "concurrent",
    "worst",
    "start",
    "long",
    "sampled",
    "eight_bits",
)

CHARTED = ("decode", "reading", "concurrent", "long")


def print_table(race: Race, stages: Sequence[str]) -> dict[str, float]:
    """Returns the ratios that belong in the chart."""
    print("| Measure | Paceline | Other | Ratio |\n|---|--:|---|--:|", flush=True)
    charted = {}
    for stage in stages:
        for title, mine, theirs, ratio in getattr(race, stage)():
            print(f"| {title} | {mine} | {theirs} | {ratio:.2f} |", flush=True)
            if stage in CHARTED and "against plain" not in title:
                charted[title] = ratio
    return charted


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev race", description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's JSON lines")
    parser.add_argument("--journal", type=Path, default=Path("build/race.json"))
    parser.add_argument("--chart", type=Path, help="an SVG file for the rows against the peer")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}")
    source = str(arguments.prompts)
    tasks = parse_tasks(read_text(arguments.prompts), source)
    if len(tasks) < 18:
        parser.error("it takes at least 18 prompts: 6 to tune the peer on, and 12 to report")

    prompts, journal = [task.prompt for task in tasks], Journal(arguments.journal)
    digest = hashlib.sha256(repr(prompts).encode()).hexdigest()
    if journal.remember("prompts", lambda: digest) != digest:
        parser.error(f"{arguments.journal} is about other prompts; name another --journal")

    with tempfile.TemporaryDirectory() as folder:
        race = Race(prompts, journal, SharedReadings(Path(folder)))
        charted = print_table(race, arguments.stages or STAGES)
    if arguments.chart:
        chart.draw(
            f"{TARGET.partition('/')[2]} Q4_K_M on {THREADS} cores", charted, arguments.chart
        )


if __name__ == "__main__":
    main()
