"""Measure how Paceline's CPU kernels scale with threads, on the shaped models.

    .venv/bin/python -m benchmarks.threads

It uses each power of two, up to the number of performance cores.
"""

import statistics
from contextlib import ExitStack

from benchmarks.common import build_parser
from benchmarks.shaped_models import SHAPES, shaped_model
from benchmarks.shapes import random_prompt
from paceline import LLM
from paceline.native.host import default_threads

_CASES = (("hybrid", 512), ("experts", 4096))
_ROUNDS = 3
_REPLY = {"max_tokens": 32, "temperature": 0, "ignore_eos": True, "cache_prompt": False}


def measure(name: str, length: int, thread_counts: list[int]) -> dict[int, list[float]]:
    """Return the median speeds of prefill and decoding for each count. The counts take turns."""
    options = {"device": "cpu", "spec_type": "none", "ctx_size": length + 256, "cache_ram": 0}
    speeds = {count: [] for count in thread_counts}
    with ExitStack() as resources:
        models = {
            count: resources.enter_context(LLM(shaped_model(name), threads=count, **options))
            for count in thread_counts
        }
        for seed in range(_ROUNDS):
            for count, llm in models.items():
                stats = llm.generate(random_prompt(name, length, seed), **_REPLY).stats
                speeds[count].append((stats.prompt_tokens_per_second, stats.tokens_per_second))
    return {
        count: list(map(statistics.median, zip(*rounds, strict=True)))
        for count, rounds in speeds.items()
    }


def main() -> None:
    build_parser(__doc__).parse_args()
    most = default_threads()
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    print("| Model | Threads | Prefill | Speed-up | Decode | Speed-up |\n|---|--:|--:|--:|--:|--:|")
    for name, length in _CASES:
        speeds = measure(name, length, counts)
        for count, pair in speeds.items():
            cells = (f"{x:.1f} | {x / one:.2f}" for x, one in zip(pair, speeds[1], strict=True))
            print(f"| {SHAPES[name].title}, {length:,} tokens | {count} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
