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

from benchmarks.heats import Heat, Journal, rate
from benchmarks.llama_server import Server
from paceline import LLM, Draft, Drafter, Guess
from paceline.bench.contenders import Contender, Local, Peer
from paceline.bench.prompts import bundled_tasks, parse_tasks
from paceline.cli.text import decode_text
from paceline.models import resolve_model

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS, CONTEXT = 2, 4608
DRAFT_SETTINGS = ((2, 0), (4, 0.6), (8, 0.8))  # n-max and p-min
NGRAM_KINDS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
SWEEP_TOKENS, SWEEP_CHARACTERS = 32, 800
LONG_CHARACTERS = 17_000  # about 4,000 tokens

Row = tuple[str, str, str, float]
"""What was measured, our figure, the other figure, and their ratio."""


class Useless(Drafter):
    def propose(self, drafts: Sequence[Draft]) -> list[Guess]:
        return [Guess(1000 + len(draft.tokens) % 1000, 0.9) for draft in drafts]


def ours(resources: ExitStack, quant: str = "Q4_K_M", **options: object) -> LLM:
    llm = LLM(f"{TARGET}:{quant}", threads=THREADS, ctx_size=CONTEXT, **options)
    return resources.enter_context(llm)


def start_server(setting: str, quant: str = "Q4_K_M") -> Server:
    flags = [str(resolve_model(DRAFT)) if word == "DRAFT" else word for word in setting.split()]
    return Server(resolve_model(f"{TARGET}:{quant}"), flags, THREADS, CONTEXT)


def peers(resources: ExitStack, *settings: str, quant: str = "Q4_K_M") -> dict[str, Contender]:
    return {
        setting: Peer(resources.enter_context(closing(start_server(setting, quant))).url)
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
        self._short = [task.prompt for task in bundled_tasks() if len(task.prompt) < 200]
        self._short += sorted(self._reported, key=len)[:6]
        self._long = "\n\n".join(sorted(prompts, key=len, reverse=True))[:LONG_CHARACTERS]

    def _sweep(self, title: str, settings: Sequence[str], quant: str) -> dict[str, float]:
        heats = self._journal.heats(
            f"sweep of {title} at {quant}",
            lambda resources: peers(resources, *settings, quant=quant),
            singly(self._tuning),
            max_tokens=SWEEP_TOKENS,
            temperature=0,
        )
        return {setting: rate(heats, setting) for setting in settings}

    def _best_settings(self, quant: str) -> tuple[str, str]:
        """The peer's best plain setting, and its best of all. Few servers fit in memory at once,
        so each round has the plain one as its yardstick."""
        rates = self._sweep("attention", ["-fa on", "-fa off"], quant)
        plain = max(rates, key=rates.__getitem__)
        drafting = f"{plain} --spec-type draft-simple -md DRAFT --spec-draft-n-max"
        rounds = {"drafts": [f"{drafting} {n} --spec-draft-p-min {p}" for n, p in DRAFT_SETTINGS]}
        if quant == "Q4_K_M":
            rounds["n-grams"] = [f"{plain} --spec-type {kind}" for kind in NGRAM_KINDS]
        gains = {}
        for title, settings in rounds.items():
            rates = self._sweep(title, [plain, *settings], quant)
            gains |= {setting: each / rates[plain] for setting, each in rates.items()}
        return plain, max(gains, key=gains.__getitem__)

    @cached_property
    def _best(self) -> tuple[str, str]:
        return self._best_settings("Q4_K_M")

    def _decode(
        self, label: str, quant: str, temperature: float, prompts: int, tokens: int
    ) -> Iterator[Row]:
        best = self._best_settings(quant)[1]

        def enter(resources: ExitStack) -> dict[str, Contender]:
            llm = ours(resources, quant)
            return {
                "plain": Local(llm, spec_n_max=0),
                "alone": Local(llm),
                "drafted": Local(ours(resources, quant, spec_draft_model=DRAFT)),
                **peers(resources, best, quant=quant),
            }

        groups = singly(self._reported[:prompts])
        heats = self._journal.heats(
            f"decode{label}", enter, groups, max_tokens=tokens, temperature=temperature
        )
        for heat in heats:
            assert heat["plain"]["text"] == heat["alone"]["text"] == heat["drafted"]["text"]
        yield row(f"Decode, draft model{label}", heats, "drafted", best)
        yield row(f"Decode, no draft model{label}", heats, "alone", best)
        yield row(f"Decode, draft model, against plain{label}", heats, "drafted", "plain")
        if not label:
            yield row("Decode, no draft model, against plain", heats, "alone", "plain")

    def decode(self) -> Iterator[Row]:
        return self._decode("", "Q4_K_M", 0, prompts=12, tokens=256)

    def sampled(self) -> Iterator[Row]:
        return self._decode(", temperature 0.8", "Q4_K_M", 0.8, prompts=6, tokens=96)

    def eight_bits(self) -> Iterator[Row]:
        return self._decode(", Q8_0", "Q8_0", 0, prompts=6, tokens=96)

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

    def reading(self) -> Iterator[Row]:
        settings = ["-fa on", "-fa off"]
        heats = self._against("reading", settings, singly(sorted(self._reported, key=len)[-2:]), 1)
        yield row("Prompt reading", heats, "ours", *settings, kind="prompt")

    def concurrent(self) -> Iterator[Row]:
        settings = ["-fa on", "-fa off", self._best[1]]
        heats = self._against("concurrent", settings, [self._short[:4], self._short[4:8]], 64)
        yield row("Four concurrent requests, total", heats, "ours", *settings, kind="total")

    def long(self) -> Iterator[Row]:
        settings = ["-fa on", "-fa off", self._best[1]]
        heats = self._against(
            "long", settings, [[f"{self._long}\n\nRetell all this at length."]], 96
        )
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
            llm = ours(resources, **options)
            return {"plain": Local(llm, spec_n_max=0), "default": Local(llm)}

        for title, (options, width, temperature) in cases.items():
            # A number in front keeps a repeated prompt from being answered out of memory.
            prompts = [f"{i + 1}. {self._short[i % len(self._short)]}" for i in range(3 * width)]
            groups = [prompts[i : i + width] for i in range(0, len(prompts), width)]
            settings = {"max_tokens": 64 if width == 1 else 32, "temperature": temperature}
            heats = self._journal.heats(title, partial(enter, options), groups, **settings)
            rows = [row(f"Against plain: {title}", [heat], "default", "plain") for heat in heats]
            yield sorted(rows, key=lambda each: each[-1])[1]

    def start(self) -> Iterator[Row]:
        setting = f"{self._best[0]} --spec-type draft-simple -md DRAFT"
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
    flags = [
        f"{TARGET}:Q4_K_M",
        "Hello",
        "-md",
        DRAFT,
        "-t",
        THREADS,
        "-c",
        CONTEXT,
        "-lv",
        1,
        "--ignore-eos",
    ]
    command = [sys.executable, "-m", "paceline", "run", *map(str, flags)]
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
