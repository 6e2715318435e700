"""Measure how much prefill the prefix cache saves, beside llama-server.

    .venv/bin/python -m benchmarks.caches [restart] [turns]

restart: the time to the first token after a restart, with the cache on disk.
turns:   the tokens prefilled in each turn of an agent's conversation, on a hybrid model.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import httpx2
import numpy as np

from benchmarks.common import CTX_SIZE, TARGET, THREADS, paceline_server, run_stages
from benchmarks.hybrid import write_hybrid
from benchmarks.llama_server import LlamaServer
from paceline.hub import resolve_model
from scripts.llama_source import llama_source

Messages = list[dict[str, str]]

MODEL = f"{TARGET}:Q4_K_M"
NO_FLASH_ATTN = ("-fa", "off")  # llama-server's faster setting for long prompts
# Python's own help: prose that is on every machine.
PARAGRAPHS = [
    " ".join(paragraph.split())
    for name in ("objects", "exceptions", "naming", "types")
    for paragraph in topics[name].split("\n\n")
    if len(paragraph) > 200
]
SYSTEM_CHARACTERS = 24_000


class Turn(NamedTuple):
    """What one chat request cost."""

    seconds: float
    """The time to the first token, measured at the client."""
    prefilled_tokens: int
    prompt_tokens: int


def send_chat(url: str, messages: Messages) -> Turn:
    body = {"messages": messages, "max_tokens": 1, "temperature": 0}
    with httpx2.Client(timeout=3600) as client:
        started = time.perf_counter()
        response = client.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
        seconds, timings = time.perf_counter() - started, response.json()["timings"]
    return Turn(seconds, timings["prompt_n"], timings["prompt_n"] + timings["cache_n"])


def message(role: str, content: str, **more: str) -> dict[str, str]:
    return {"role": role, "content": content, **more}


def prose(characters: int) -> list[str]:
    """The first paragraphs that together have at least this many characters."""
    ends = np.cumsum([len(paragraph) for paragraph in PARAGRAPHS])
    return PARAGRAPHS[: np.searchsorted(ends, characters) + 1]


def drop_page_cache(folder: str) -> None:
    """Drop a folder's files from the page cache, so that they are next read from the disk."""
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_restart() -> None:
    roles = ("user", "assistant")
    history = [message(roles[i % 2], text) for i, text in enumerate(prose(13_500))]
    if history[-1]["role"] == "assistant":
        history.pop()
    later = [*history, message("assistant", "I see."), message("user", "Why?")]

    def report(name: str, cold: Turn, warm: Turn, restore_seconds: float = 0) -> None:
        seconds = restore_seconds + warm.seconds
        print(
            f"{name}: {cold.prompt_tokens} tokens cold in {cold.seconds:.1f} s; restarted, "
            f"{warm.prefilled_tokens} prefilled in {seconds:.2f} s; "
            f"{cold.seconds / seconds:.0f} times sooner"
        )

    with tempfile.TemporaryDirectory() as folder:
        turns = []
        for messages in (history, later):
            flags = ["--prompt-cache-dir", folder]
            with paceline_server(MODEL, *flags, ctx_size=CTX_SIZE) as (url, _):
                drop_page_cache(folder)
                turns.append(send_chat(url, messages))
        report("Paceline", *turns)

    with tempfile.TemporaryDirectory() as folder:
        arguments = resolve_model(MODEL), [*NO_FLASH_ATTN, "--slot-save-path", folder, "-np", "1"]
        with closing(LlamaServer(*arguments, THREADS, CTX_SIZE)) as llama_server:
            cold = send_chat(llama_server.url, history)
            llama_server.slot_action("save", "chat")
        with closing(LlamaServer(*arguments, THREADS, CTX_SIZE)) as llama_server:
            drop_page_cache(folder)
            started = time.perf_counter()
            llama_server.slot_action("restore", "chat")
            restore_seconds = time.perf_counter() - started
            warm = send_chat(llama_server.url, later)
        report("llama-server, with slot files", cold, warm, restore_seconds)


def agent_turns() -> Iterator[tuple[str, Messages]]:
    """Yield the title and the messages of each request of an agent.

    With the random model's vocabulary, nearly every character is a token.
    """
    system = message("system", " ".join(PARAGRAPHS * 2)[:SYSTEM_CHARACTERS])
    texts = (paragraph[:200] for paragraph in reversed(PARAGRAPHS))
    messages = [system, message("user", next(texts))]
    yield "The first turn", messages
    for title in ("A tool's result", "Another"):
        reasoning = message("assistant", "Let me look.", reasoning_content=next(texts))
        messages = [*messages, reasoning, message("tool", next(texts))]
        yield title, messages
    messages = [*messages, message("assistant", next(texts)), message("user", next(texts))]
    yield "The next question, which drops the reasoning", messages
    yield "A short side request", [message("user", "Give this chat a title.")]
    messages = [*messages, message("assistant", next(texts)), message("user", next(texts))]
    yield "The question after it", messages
    yield "That question, edited", [*messages[:-1], message("user", next(texts))]
    yield "A new chat with the same system prompt", [system, message("user", next(texts))]


def measure_turns() -> None:
    template = llama_source() / "models/templates/Qwen3.5-4B.jinja"
    flags = ["--chat-template-file", str(template), "-np", "1"]
    with tempfile.TemporaryDirectory() as folder:
        model = write_hybrid(Path(folder), width=256, layers=4, padding=1000)
        with (
            paceline_server(str(model), *flags, ctx_size=32768) as (url, _),
            closing(LlamaServer(model, [*flags, *NO_FLASH_ATTN], THREADS, 32768)) as llama_server,
        ):
            print("| Turn | Prompt | Paceline prefills | llama-server prefills |")
            print("|---|--:|--:|--:|")
            for title, messages in agent_turns():
                ours, theirs = send_chat(url, messages), send_chat(llama_server.url, messages)
                costs = [
                    f"{each.prefilled_tokens:,} in {each.seconds:.2f} s" for each in (ours, theirs)
                ]
                print(f"| {title} | {ours.prompt_tokens:,} | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    run_stages(__doc__, {"restart": measure_restart, "turns": measure_turns})
