"""Paceline against llama-server at its best setting, and against its own plain decoding.

    ./dev race --prompts question.jsonl [STAGE ...]

It prints the rows of docs/performance.md. What it has measured is kept in a journal, so that it
resumes when run again; delete the journal to start afresh.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.heats import Heat, Journal, rate
from benchmarks.llama_server import Server
from paceline import LLM, Draft, Drafter, Guess
from paceline.bench.contenders import Contender, Local, Peer
from paceline.bench.prompts import bundled_tasks, parse_tasks
from paceline.cli.text import decode_text
from paceline.models import resolve_model
from scripts.host import say

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS, CONTEXT = 2, 4608
ATTENTION_SETTINGS = ("-fa on", "-fa off")
DRAFT_SETTINGS = ((2, 0), (4, 0.6), (8, 0.8))  # n-max and p-min
NGRAM_KINDS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
SWEEP_TOKENS, SWEEP_CHARACTERS, SWEEP_CONTEXT = 32, 400, 512
LONG_CHARACTERS = 17_000  # about 4,000 tokens

Row = tuple[str, str, str, float]
"""What was measured, our figure, the other figure, and their ratio."""


class Best(NamedTuple):
    """The peer's fastest flags: without speculation, with a draft model, and of all."""

    plain: str
    drafting: str
    overall: str


class Useless(Drafter):
    def propose(self, drafts: Sequence[Draft]) -> list[Guess]:
        return [Guess(1000 + len(draft.tokens) % 1000, 0.9) for draft in drafts]


def ours(resources: ExitStack, quant: str = "Q4_K_M", **options: object) -> LLM:
    llm = LLM(f"{TARGET}:{quant}", threads=THREADS, ctx_size=CONTEXT, **options)
    return resources.enter_context(llm)


def start_server(setting: str, quant: str = "Q4_K_M", ctx_size: int = CONTEXT) -> Server:
    flags = [str(resolve_model(DRAFT)) if word == "DRAFT" else word for word in setting.split()]
    return Server(resolve_model(f"{TARGET}:{quant}"), flags, THREADS, ctx_size)


def peers(resources: ExitStack, *settings: str, **options: Any) -> dict[str, Contender]:
    return {
        setting: Peer(resources.enter_context(closing(start_server(setting, **options))).url)
        for setting in dict.fromkeys(settings)
    }


def row(title: str, heats: Sequence[Heat], name: str, *others: str, kind: str = "decode") -> Row:
    """Against whichever of the others did best."""
    other = max(others, key=lambda each: rate(heats, each, kind))
    mine, theirs = rate(heats, name, kind), rate(heats, other, kind)
    return title, f"{mine:.1f}", f"{theirs:.1f} ({other})", mine / theirs


def singly(prompts: Sequence[str]) -> list[list[str]]:
    return [[prompt] for prompt in prompts]


class Race:
    def __init__(self, prompts: Sequence[str], journal: Journal) -> None:
        self._journal = journal
        # Spec-Bench lists its six kinds of work one after another, in equal numbers.
        sixth = len(prompts) // 6
        self._tuning = [prompt[:SWEEP_CHARACTERS] for prompt in prompts[::sixth][:6]]
        self._reported = [prompts[k * sixth + sixth * i // 3] for i in (1, 2) for k in range(6)]
        self._short = sorted(self._reported, key=len)[:8]
        self._long = "\n\n".join(sorted(prompts, key=len, reverse=True))[:LONG_CHARACTERS]

    def _sweep(self, title: str, settings: Sequence[str]) -> list[str]:
        """The settings, fastest first."""
        heats = self._journal.heats(
            f"sweep of {title}",
            lambda resources: peers(resources, *settings, ctx_size=SWEEP_CONTEXT),
            singly(self._tuning),
            max_tokens=SWEEP_TOKENS,
            temperature=0,
        )
        ranking = sorted(settings, key=lambda setting: -rate(heats, setting))
        for setting in ranking:
            say(f"{rate(heats, setting):.2f} tokens a second with {setting}")
        return ranking

    @cached_property
    def _best(self) -> Best:
        plain = self._sweep("attention", ATTENTION_SETTINGS)[0]
        drafting = f"{plain} --spec-type draft-simple -md DRAFT --spec-draft-n-max"
        drafts = [f"{drafting} {n} --spec-draft-p-min {p}" for n, p in DRAFT_SETTINGS]
        ngrams = [f"{plain} --spec-type {kind}" for kind in NGRAM_KINDS]
        ranking = self._sweep("speculation", [plain, *drafts, *ngrams])
        return Best(plain, min(drafts, key=ranking.index), ranking[0])

    def _decode(
        self,
        label: str,
        prompts: Sequence[str],
        settings: Sequence[str],
        quant: str = "Q4_K_M",
        **request: float,
    ) -> Iterator[Row]:
        def enter(resources: ExitStack) -> dict[str, Contender]:
            llm = ours(resources, quant)
            return {
                # These two read a prompt once between them, which no decode time includes.
                "plain": Local(llm, spec_n_max=0, cache_prompt=True),
                "alone": Local(llm, cache_prompt=True),
                "drafted": Local(ours(resources, quant, spec_draft_model=DRAFT)),
                **peers(resources, *settings, quant=quant),
            }

        heats = self._journal.heats(f"decode{label}", enter, singly(prompts), **request)
        for heat in heats:
            assert heat["plain"]["text"] == heat["alone"]["text"] == heat["drafted"]["text"]
        yield row(f"Decode, draft model{label}", heats, "drafted", *settings)
        yield row(f"Decode, no draft model{label}", heats, "alone", *settings)
        yield row(f"Decode, draft model, against plain{label}", heats, "drafted", "plain")
        if not label:
            yield row("Decode, no draft model, against plain", heats, "alone", "plain")

    def decode(self) -> Iterator[Row]:
        return self._decode("", self._reported, [self._best.overall], max_tokens=256, temperature=0)

    # Whether the peer's drafts pay changes with the temperature and the type, so both run.

    def sampled(self) -> Iterator[Row]:
        label, prompts = ", temperature 0.8", self._short[1::2]
        return self._decode(label, prompts, self._best[:2], max_tokens=64, temperature=0.8)

    def eight_bits(self) -> Iterator[Row]:
        prompts = self._short[1::2]
        return self._decode(", Q8_0", prompts, self._best[:2], "Q8_0", max_tokens=64, temperature=0)

    def editing(self) -> Iterator[Row]:
        def enter(resources: ExitStack) -> dict[str, Contender]:
            llm = ours(resources)
            return {"plain": Local(llm, spec_n_max=0), "alone": Local(llm)}

        prompts = [task.prompt for task in bundled_tasks() if task.workload == "code-editing"]
        heats = self._journal.heats(
            "editing", enter, singly(prompts), max_tokens=256, temperature=0
        )
        yield row("Code editing, no draft model, against plain", heats, "alone", "plain")

    def _against(
        self, title: str, settings: Sequence[str], groups: Sequence[Sequence[str]], tokens: int
    ) -> list[Heat]:
        def enter(resources: ExitStack) -> dict[str, Contender]:
            return {
                "ours": Local(ours(resources, spec_draft_model=DRAFT)),
                **peers(resources, *settings),
            }

        return self._journal.heats(title, enter, groups, max_tokens=tokens, temperature=0)

    def _longest_prompt(self) -> list[Heat]:
        return self._against("reading", ATTENTION_SETTINGS, [[max(self._reported, key=len)]], 16)

    def reading(self) -> Iterator[Row]:
        heats = self._longest_prompt()
        yield row("Prompt reading", heats, "ours", *ATTENTION_SETTINGS, kind="prompt")

    def concurrent(self) -> Iterator[Row]:
        settings = [self._best.plain, self._best.overall]
        heats = self._against("concurrent", settings, [self._short[::2]], 96)
        yield row("Four concurrent requests, total", heats, "ours", *settings, kind="total")

    def long(self) -> Iterator[Row]:
        # The peer takes minutes over this prompt, so its attention is chosen on a shorter one.
        attention = max(ATTENTION_SETTINGS, key=partial(rate, self._longest_prompt()))
        setting = self._best.overall.replace(self._best.plain, attention)
        prompt = f"{self._long}\n\nRetell all this at length."
        heats = self._against("long", [setting], [[prompt]], 96)
        yield row(f"Decode at {heats[0]['ours']['prompt_tokens']} tokens", heats, "ours", setting)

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
            llm = ours(resources, **options)
            return {"plain": Local(llm, spec_n_max=0), "default": Local(llm)}

        for title, (options, width, temperature) in cases.items():
            # Each is new to the drafters, which would remember an answer.
            prompts = [f"Tell me about the year {1500 + 19 * i}." for i in range(3 * width)]
            groups = [prompts[i : i + width] for i in range(0, len(prompts), width)]
            settings = {"max_tokens": 64 if width == 1 else 32, "temperature": temperature}
            heats = self._journal.heats(title, partial(enter, options), groups, **settings)
            rows = [row(f"Against plain: {title}", [heat], "default", "plain") for heat in heats]
            yield sorted(rows, key=lambda each: each[-1])[1]

    def start(self) -> Iterator[Row]:
        setting = self._best.drafting
        pairs = [
            self._journal.remember(f"start: {i + 1}", lambda: [_start_ours(), _start_peer(setting)])
            for i in range(3)
        ]
        for index, title in enumerate(["Seconds to the first token", "Peak memory, MiB"]):
            mine, theirs = (
                statistics.median(pair[side][index] for pair in pairs) for side in (0, 1)
            )
            yield title, f"{mine:.1f}", f"{theirs:.1f} ({setting})", mine / theirs


def _peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _start_ours() -> tuple[float, float]:
    model, draft = resolve_model(f"{TARGET}:Q4_K_M"), resolve_model(DRAFT)
    flags = f"-p Hello -t {THREADS} -c {CONTEXT} -lv 1 --ignore-eos".split()
    command = [sys.executable, "-m", "paceline", "run", model, "-md", draft, *flags]
    started = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read(30)
        peak = _peak_mib(process.pid)
        process.kill()
    return seconds, peak


def _start_peer(setting: str) -> tuple[float, float]:
    started = time.perf_counter()
    with closing(start_server(setting)) as server:
        peer = Peer(server.url)
        ready = time.perf_counter() - started
        run = peer("Hello", {"max_tokens": 8})
        return ready + run.first_token_seconds, _peak_mib(server.process.pid)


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev race", description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's JSON lines")
    parser.add_argument("--journal", type=Path, default=Path("build/race.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}")
    source = str(arguments.prompts)
    tasks = parse_tasks(decode_text(arguments.prompts.read_bytes(), source), source)
    if len(tasks) < 18:
        parser.error("it takes at least 18 prompts: 6 to tune the peer on, and 12 to report")

    race = Race([task.prompt for task in tasks], Journal(arguments.journal))
    print("| Measure | Paceline | Other | Ratio |\n|---|--:|---|--:|", flush=True)
    for stage in arguments.stages or STAGES:
        for title, mine, theirs, ratio in getattr(race, stage)():
            print(f"| {title} | {mine} | {theirs} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
