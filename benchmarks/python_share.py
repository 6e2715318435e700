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


def share_of_steps() -> float:
    messages = [{"role": "user", "content": "Explain how a hash table works, with an example."}]
    with (
        LLM(TARGET, spec_draft_model=DRAFT, threads=THREADS, ctx_size=1024) as llm,
        timed_passes() as passes,
    ):
        for _ in llm.stream_chat(messages, max_tokens=128, seed=1):
            pass
    starts, ends = np.array(passes[1:]).T  # the first reads the prompt
    return 1 - (ends - starts).sum() / (ends[-1] - starts[0])


def sampling_seconds() -> float:
    logits = np.random.default_rng(0).normal(0, 3, VOCABULARY).astype(np.float32)
    sampler, history = Sampler(RequestOptions.parse({}), 1, 0, {}), np.zeros(1, np.int32)
    return timeit.timeit(lambda: sampler.choose(logits, history), number=DRAWS) / DRAWS


if __name__ == "__main__":
    print(f"Outside libllama: {share_of_steps():.1%} of decoding")
    print(f"Sampling from {VOCABULARY:,} tokens: {sampling_seconds() * 1000:.2f} ms")
