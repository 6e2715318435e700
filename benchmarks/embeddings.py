"""Tokens a second over HTTP when embedding and reranking, beside llama-server on the same files.

    .venv/bin/python -m benchmarks.embeddings

The peer runs at whichever of its settings is the fastest for each workload.
"""

import itertools
import pydoc_data.topics
import random
import statistics
import time
from contextlib import ExitStack, closing
from typing import Any

import httpx2

from benchmarks.llama_server import Server
from benchmarks.serving import server
from benchmarks.sweep import THREADS
from paceline import pull

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ROUNDS = 5
SETTINGS = list(itertools.product(("on", "off"), (4, 32)))  # flash attention, slots


def texts(count: int, fewest: int, most: int) -> list[str]:
    """Runs of so many words from Python's reference manual."""
    words = [w for w in " ".join(pydoc_data.topics.topics.values()).split() if w.isalpha()]
    chance = random.Random(0)
    starts = (chance.randrange(len(words) - most) for _ in range(count))
    return [" ".join(words[start : start + chance.randint(fewest, most)]) for start in starts]


def speed(client: httpx2.Client, url: str, bodies: list[dict[str, Any]]) -> float:
    started = time.perf_counter()
    responses = [client.post(url, json=body).raise_for_status() for body in bodies]
    seconds = time.perf_counter() - started
    return sum(response.json()["usage"]["prompt_tokens"] for response in responses) / seconds


def race(name: str, flag: str, route: str, workloads: dict[str, list[dict[str, Any]]]) -> None:
    model = pull(name)
    with ExitStack() as stack:
        client = stack.enter_context(httpx2.Client(timeout=600))
        ours, _ = stack.enter_context(server(str(model), flag))
        peers = {}
        for attention, slots in SETTINGS:
            flags = [flag, "-fa", attention, "-np", str(slots)]
            peer = stack.enter_context(closing(Server(model, flags, THREADS, 512 * slots)))
            peers[" ".join(flags[1:])] = peer.url
        for workload, bodies in workloads.items():
            urls = {"ours": ours, **peers}
            rounds = [
                {who: speed(client, url + route, bodies) for who, url in urls.items()}
                for _ in range(1 + ROUNDS)
            ][1:]
            medians = {who: statistics.median(each[who] for each in rounds) for who in urls}
            best = max(peers, key=medians.__getitem__)
            ratio = statistics.median(each["ours"] / each[best] for each in rounds)
            print(
                f"{name}, {workload}: {medians['ours']:,.0f} against {medians[best]:,.0f} "
                f"({best}), {ratio:.2f} times",
                flush=True,
            )


def main() -> None:
    batches = {
        "256 sentences": [{"input": texts(256, 8, 24)}],
        "32 passages": [{"input": texts(32, 100, 200)}],
        "a sentence at a time": [{"input": text} for text in texts(128, 8, 24)],
    }
    ranking = {"48 documents": [{"query": "what is a generator", "documents": texts(48, 40, 100)}]}
    for tag in ("F16", "Q8_0"):
        race(f"{EMBEDDER}:{tag}", "--embeddings", "/v1/embeddings", batches)
        race(f"{RANKER}:{tag}", "--rerank", "/v1/rerank", ranking)


if __name__ == "__main__":
    main()
