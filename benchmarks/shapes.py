"""Measure models with the shapes of Qwen3.5 and random weights, also at a long context.

    .venv/bin/python -m benchmarks.shapes [PYTHON]

This compares the checkout with llama-server, or with the Paceline that another interpreter has
installed. Nobody speculates there, since random weights write only noise.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

from benchmarks.common import THREADS, build_parser, paceline_server
from benchmarks.interleaved import Journal, Row, build_row, split_batches
from benchmarks.llama_server import LlamaServer
from benchmarks.shaped_models import SHAPES, shaped_model
from benchmarks.sweep import ATTENTION, server_flags
from paceline import LLM, Draft, Drafter, Guess
from paceline.bench.contenders import Contender, Run

# A model, the tokens of each prompt, the number of prompts, and how often the last one is sent
# again. It is cached by then, so those rounds quickly add to the samples of decoding.
CASES = (("hybrid", 512, 4, 0), ("experts", 512, 8, 16), ("experts", 16_000, 2, 16))
_REPLY = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}
_FIRST_WORD = 259  # The tokens before it are control tokens and bytes.
_DRAFT_TOKENS, _STEP_ROUNDS = 3, 7

StartPeers = Callable[[ExitStack, Path, int], dict[str, Contender]]
"""Starts the servers to compare with, for a model's file and a context size."""


def random_prompt(name: str, length: int, seed: int) -> list[int]:
    random = np.random.default_rng(seed)
    return random.integers(_FIRST_WORD, SHAPES[name].vocabulary, length).tolist()


def complete(url: str, prompt: str, settings: Mapping[str, Any]) -> Run:
    """Stream and time a completion. The prompt is a list of token ids, in JSON."""
    tokens = json.loads(prompt)
    body = {"prompt": tokens, "stream": True, "cache_prompt": True, **settings}
    started = time.perf_counter()
    with httpx2.stream("POST", f"{url}/completion", json=body, timeout=3600) as response:
        lines = response.raise_for_status().iter_lines()
        events = [(time.perf_counter(), line) for line in lines if line.startswith("data:")]
    (first, _), (last, final) = events[0], events[-1]
    generated = json.loads(final.removeprefix("data:"))["tokens_predicted"]
    return Run("", len(tokens), generated, first - started, last - first, 0.0, None)


def start_paceline(
    resources: ExitStack, model: Path, ctx_size: int, python: str = sys.executable
) -> Contender:
    flags = "--spec-type", "none", "--cache-ram", "0", "-np", "1"
    server = paceline_server(str(model), *flags, ctx_size=ctx_size, python=python)
    return partial(complete, resources.enter_context(server)[0])


def start_llama_servers(resources: ExitStack, model: Path, ctx_size: int) -> dict[str, Contender]:
    def start(setting: str) -> Contender:
        server = LlamaServer(model, server_flags(f"{setting} -np 1"), THREADS, ctx_size)
        return partial(complete, resources.enter_context(closing(server)).url)

    return {setting: start(setting) for setting in ATTENTION}


def compare(journal: Journal, start_peers: StartPeers) -> Iterator[Row]:
    """Measure prefill and plain decoding in each of `CASES`, against the fastest peer."""

    def start(model: Path, ctx_size: int, resources: ExitStack) -> dict[str, Contender]:
        ours = start_paceline(resources, model, ctx_size)
        return {"ours": ours, **start_peers(resources, model, ctx_size)}

    for name, length, count, repeats in CASES:
        title = f"{SHAPES[name].title}, random weights, {length:,} tokens"
        prompts = [json.dumps(random_prompt(name, length, seed)) for seed in range(count)]
        prompts += prompts[-1:] * repeats
        clients = partial(start, shaped_model(name), length + 256)
        rounds = journal.run_rounds(title, clients, split_batches(prompts), **_REPLY)
        peers = [each for each in rounds[0] if each != "ours"]
        yield build_row(f"Decode: {title}", rounds, "ours", *peers)
        yield build_row(f"Prefill: {title}", rounds[:count], "ours", *peers, kind="prefill")


class _RecordedDrafter(Drafter):
    """A drafter that proposes the tokens of `reply`."""

    reply: Sequence[int] = ()

    def propose(self, drafts: Sequence[Draft]) -> list[Guess]:
        return [
            Guess(self.reply[len(tokens) - request.prompt_length]) for request, tokens in drafts
        ]


def step_costs() -> Iterator[Row]:
    """Measure a whole step with three draft tokens, against a step without any."""
    recorded = _RecordedDrafter()
    cases = {
        "A step that verifies 4 tokens": ("hybrid", {"spec_type": "none", "drafters": [recorded]}),
        "A step with 3 draft tokens from an MTP head": ("mtp", {"spec_type": "draft-mtp"}),
    }
    fixed = {"spec_adaptive": False, "spec_draft_n_max": _DRAFT_TOKENS}
    for title, (name, options) in cases.items():
        rounds = []
        with LLM(shaped_model(name), threads=THREADS, ctx_size=1024, **fixed, **options) as llm:
            prompt = random_prompt(name, 256, 0)
            for _ in range(_STEP_ROUNDS):
                plain = llm.generate(prompt, spec_n_max=0, **_REPLY)
                recorded.reply = plain.token_ids
                drafted = llm.generate(prompt, **_REPLY)
                assert drafted.token_ids == plain.token_ids
                assert drafted.stats.draft_tokens > drafted.stats.decode_steps
                both = (drafted.stats, plain.stats)
                rounds.append([each.decode_seconds / (each.decode_steps - 1) for each in both])
        ours, plain_step = (f"{1000 * seconds:.1f} ms" for seconds in np.median(rounds, axis=0))
        yield title, ours, f"{plain_step} (plain)", statistics.median(a / b for a, b in rounds)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("python", nargs="?", metavar="PYTHON", help="another Paceline's Python")
    python = parser.parse_args().python

    def start_other(resources: ExitStack, model: Path, ctx_size: int) -> dict[str, Contender]:
        return {"other": start_paceline(resources, model, ctx_size, python)}

    rows = compare(Journal(), start_other if python else start_llama_servers)
    for title, ours, theirs, ratio in rows if python else itertools.chain(rows, step_costs()):
        print(f"| {title} | {ours} | {theirs} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
