"""How much of decoding is spent outside libllama, and what sampling a huge vocabulary costs.

python -m benchmarks.python_share
"""

import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from benchmarks.sweep import DRAFT, TARGET, THREADS
from paceline import LLM
from paceline.bench.prompts import bundled_tasks
from paceline.native.library import llama
from paceline.options import RequestOptions
from paceline.sampling.sampler import Sampler

VOCABULARY, DRAWS = 250_000, 1000


@contextmanager
def timed_passes() -> Iterator[list[tuple[float, float]]]:
    """When each pass of any model starts and ends."""
    passes, decode = [], llama.llama_decode

    def timed_decode(*arguments: object) -> int:
        started = time.perf_counter()
        status = decode(*arguments)
        passes.append((started, time.perf_counter()))
        return status

    with patch.object(llama, "llama_decode", timed_decode):
        yield passes


def seconds_by_workload() -> dict[str, tuple[float, float]]:
    """Outside libllama and in all, for one reply to each bundled kind of prompt."""
    seconds = {}
    with LLM(TARGET, spec_draft_model=DRAFT, threads=THREADS, ctx_size=1024) as llm:
        for workload, prompt in dict(bundled_tasks()).items():
            messages = [{"role": "user", "content": prompt}]
            with timed_passes() as passes:
                llm.stream_chat(messages, max_tokens=128, seed=1).result()
            starts, ends = np.array(passes[1:]).T  # the first reads the prompt
            seconds[workload] = (starts[1:] - ends[:-1]).sum(), ends[-1] - starts[0]
    return seconds


def sampling_seconds() -> float:
    logits = np.random.default_rng(0).normal(0, 3, VOCABULARY).astype(np.float32)
    sampler, history = Sampler(RequestOptions.parse({}), 1, 0, {}), np.zeros(1, np.int32)
    return timeit.timeit(lambda: sampler.choose(logits, history), number=DRAWS) / DRAWS


if __name__ == "__main__":
    by_workload = seconds_by_workload()
    rows = {**by_workload, "all": np.sum(list(by_workload.values()), axis=0)}
    for name, (outside, whole) in rows.items():
        print(f"Outside libllama, {name}: {outside / whole:.1%} of decoding")
    print(f"Sampling from {VOCABULARY:,} tokens: {sampling_seconds() * 1000:.2f} ms")
