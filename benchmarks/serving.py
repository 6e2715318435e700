"""What HTTP and a JSON schema cost, and whether the server lasts under a mixed load.

.venv/bin/python -m benchmarks.serving [overhead] [soak]
"""

import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import takewhile

import httpx2
import psutil

from benchmarks.sweep import DRAFT, TARGET, THREADS
from paceline import LLM
from paceline.bench.contenders import Contender, Local, Peer

SOAK_SECONDS, MOST_REQUESTS, CLIENTS = 1800, 100_000, 16
FIELDS = {"name": "string", "capital": "string", "population": "integer", "languages": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
}
COUNTRIES = ("Peru", "Kenya", "Nepal", "Norway", "Chile", "Ghana", "Laos", "Malta")
LAMP = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}


@contextmanager
def server(model: str, *flags: str, ctx_size: int = 2048) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "paceline", "serve", model, "--port", "0"]
    with subprocess.Popen(
        [*command, "-t", str(THREADS), "-c", str(ctx_size), *flags], stderr=subprocess.PIPE
    ) as process:
        try:
            found = (re.match(rb"Listening on (\S+)", line) for line in process.stderr)
            url = next(filter(None, found))[1].decode()
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()


def compare(title: str, prompts: list[str], first: Contender, second: Contender) -> None:
    ratios = []
    for index, prompt in enumerate(prompts):
        settings = {"max_tokens": 64, "temperature": 0}
        runs = {each: each(prompt, settings) for each in (first, second)[:: index % 2 * 2 - 1]}
        ours, other = ((runs[e].tokens - 1) / runs[e].decode_seconds for e in (first, second))
        ratios.append(ours / other)
    print(f"{title}: {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")


def overhead() -> None:
    model = f"{TARGET}:Q4_K_M"
    with server(model) as (url, _), LLM(model, threads=THREADS, ctx_size=2048) as llm:
        remote = Peer(url)
        prose = [f"Tell me about the history of {country}." for country in COUNTRIES]
        compare("HTTP against in-process", prose, remote, Local(llm))

    # Each has a server of its own, or the drafters would remember the other's answer.
    with server(model) as (url, _), server(model) as (other_url, _):
        constrained, keys = Peer(url), ", ".join(FIELDS)
        compare(
            "With a schema against without",
            [
                f"Describe {country} as one JSON object with the keys {keys}."
                for country in COUNTRIES
            ],
            lambda prompt, settings: constrained(prompt, {**settings, "json_schema": SCHEMA}),
            Peer(other_url),
        )


def mixed_request(number: int) -> tuple[str, dict[str, object]]:
    choose = random.Random(number).choice
    text = f"Count from {number % 50}."
    messages = [{"role": "user", "content": text}]
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": LAMP}}]
    path, body = choose(
        [
            ("/completion", {"prompt": text, "n_probs": 3}),
            ("/completion", {"prompt": text, "regex": "[0-9 ,]+", "mirostat": 2}),
            ("/v1/completions", {"prompt": text, "n": 2}),
            ("/v1/chat/completions", {"messages": messages, "json_schema": LAMP}),
            ("/v1/chat/completions", {"messages": messages, "tools": tools}),
            ("/v1/responses", {"input": text}),
            ("/v1/messages", {"messages": messages}),
            ("/v1/chat/completions", {"messages": messages, "top_k": "many"}),
            ("/tokenize", {"content": text}),
        ]
    )
    return path, {**body, "max_tokens": 4, "stream": choose([True, False])}


def soak() -> None:
    with (
        server(DRAFT, "-t", "1") as (url, process),
        httpx2.Client(base_url=url, timeout=600) as client,
    ):
        memory, started = [], time.monotonic()

        def send(number: int) -> str:
            path, body = mixed_request(number)
            if number % 10:
                response = client.post(path, json=body)
                has_failed = response.is_success and '"error":{' in response.text
                return "error event" if has_failed else str(response.status_code)
            endless = {"prompt": "1, 2,", "ignore_eos": True, "stream": body["stream"]}
            try:
                with client.stream("POST", "/completion", json=endless, timeout=0.5) as response:
                    assert response.is_success
            except httpx2.TimeoutException:
                pass
            return "disconnected"

        def keep_sending(first: int) -> Counter[str]:
            numbers = range(first, MOST_REQUESTS, CLIENTS)
            in_time = takewhile(lambda _: time.monotonic() < started + SOAK_SECONDS, numbers)
            return Counter(map(send, in_time))

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(keep_sending, first) for first in range(CLIENTS)]
            while wait(clients, timeout=SOAK_SECONDS / 10).not_done:
                memory.append(process.memory_info().rss >> 20)
        outcomes = sum((each.result() for each in clients), Counter())
        time.sleep(1)
        held = sum(slot["is_processing"] for slot in client.get("/slots").json())
        memory.append(process.memory_info().rss >> 20)
    print(f"Outcomes: {json.dumps(outcomes)}\nSlots held: {held}\nMiB after each tenth: {memory}")
    if held or outcomes.keys() - {"200", "400", "disconnected"}:
        sys.exit(1)


if __name__ == "__main__":
    stages = {"overhead": overhead, "soak": soak}
    for name in sys.argv[1:] or stages:
        stages[name]()
