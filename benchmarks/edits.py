"""Measure the time that KV shifting saves after an edit, and the KL divergence that it causes.

    .venv/bin/python -m benchmarks.edits [dense] [nope] [vision] [hybrid]

dense:  SmolLM2-1.7B, beside llama-server.
nope:   SmolLM3-3B, in which every fourth layer has no RoPE.
vision: SmolVLM-256M, with a picture after the edit.
hybrid: random weights in the shape of Qwen3.5-2B, whose divergence would mean nothing.
"""

import statistics
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

from benchmarks.caches import MODEL, NO_FLASH_ATTN, PARAGRAPHS, message, prose, send_chat
from benchmarks.common import CTX_SIZE, THREADS, run_stages
from benchmarks.divergence import kl_divergence
from benchmarks.llama_server import LlamaServer
from benchmarks.shaped_models import shaped_model
from benchmarks.shapes import random_prompt
from paceline import LLM, Image, Reply
from paceline.hub import resolve_model
from scripts.smolvlm import converted_smolvlm

Prompt = list[Any]

CACHE_REUSE = 32  # the shortest run of tokens that is shifted
COMPARED_TOKENS = 16
ROUNDS = 3
REQUEST = "Sum this text up in a few sentences."


def load(model: str | Path, **options: Any) -> LLM:
    """Load a model that has only one conversation to reuse: the one in its slot."""
    settings = {"threads": THREADS, "ctx_size": CTX_SIZE, "parallel": 1, "cache_ram": 0}
    return LLM(model, **settings, spec_type="none", temperature=0, **options)


def edited_texts(characters: int) -> dict[str, str]:
    """Versions of one text, by the title of their edit. The original's title is empty."""
    first, second, third, *rest = prose(characters)
    other = PARAGRAPHS[-1]
    texts = {
        "": [first, second, third, *rest],
        "A paragraph deleted": [first, third, *rest],
        "A paragraph inserted": [first, other, second, third, *rest],
        "A paragraph replaced": [first, other, third, *rest],
    }
    return {title: "\n\n".join(paragraphs) for title, paragraphs in texts.items()}


def reply_logprobs(llm: LLM, prompt: Prompt, reply: list[int], **options: Any) -> np.ndarray:
    """The log-probabilities of all tokens, at each position of the reply."""
    rows = np.empty((len(reply), llm.info.vocabulary_size))
    for index, row in enumerate(rows):
        longer = [*prompt, *reply[:index]]
        found = llm.generate(longer, max_tokens=1, top_logprobs=len(row), **options)
        for entry in found.logprobs[0].top_logprobs:
            row[entry.id] = entry.logprob
    return rows


def describe_cost(replies: list[Reply]) -> str:
    stats = replies[0].stats
    seconds = statistics.median(reply.stats.prompt_seconds for reply in replies)
    return f"{stats.prompt_tokens - stats.cached_tokens:,} in {seconds:.2f} s"


def compare(llm: LLM, prompts: Mapping[str, Prompt], *, has_meaning: bool = True) -> Iterator[str]:
    """Yield a table's row for each edit of `prompts[""]`, without and with KV shifting in turns."""
    with tempfile.TemporaryDirectory() as folder:
        llm.generate(prompts[""], max_tokens=1, n_cache_reuse=CACHE_REUSE)
        llm.save_slot(0, saved := Path(folder, "original"))

        def after_original(prompt: Prompt, cache_reuse: int, max_tokens: int) -> Reply:
            llm.restore_slot(0, saved)
            return llm.generate(prompt, max_tokens=max_tokens, n_cache_reuse=cache_reuse)

        for title, prompt in list(prompts.items())[1:]:
            replies: dict[int, list[Reply]] = {0: [], CACHE_REUSE: []}
            rows = []
            for is_last in [False] * (ROUNDS - 1) + [has_meaning]:
                for reuse, done in replies.items():
                    done.append(after_original(prompt, reuse, COMPARED_TOKENS if is_last else 1))
                    if is_last:
                        tokens = replies[0][-1].token_ids
                        rows.append(reply_logprobs(llm, prompt, tokens, n_cache_reuse=reuse))
            cells = [title, *map(describe_cost, replies.values())]
            if rows:
                divergence = kl_divergence(*rows)
                cells += [f"{divergence.mean():.3f}", f"{divergence.max():.3f}"]
            yield f"| {' | '.join(cells)} |"


def print_table(rows: Iterator[str]) -> None:
    print("| Edit | Prefilled again | Shifted | Mean KL | Worst KL |\n|---|" + "--:|" * 4)
    for row in rows:
        print(row, flush=True)


def text_chats() -> dict[str, list[dict[str, str]]]:
    texts = edited_texts(4000).items()
    return {title: [message("user", f"{text}\n\n{REQUEST}")] for title, text in texts}


def measure_text(model: str) -> None:
    with load(model) as llm:
        chats = text_chats().items()
        print_table(compare(llm, {t: llm.tokenize(llm.apply_template(m)) for t, m in chats}))


def measure_dense() -> None:
    measure_text(MODEL)
    chats = text_chats()
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-np 1 -cram 0 --cache-reuse {CACHE_REUSE} --slot-save-path {folder}".split()
        arguments = resolve_model(MODEL), [*flags, *NO_FLASH_ATTN], THREADS, CTX_SIZE
        with closing(LlamaServer(*arguments)) as server:
            send_chat(server.url, chats.pop(""))
            server.slot_action("save", "original")
            for title, messages in chats.items():
                server.slot_action("restore", "original")
                turn = send_chat(server.url, messages)
                print(f"llama-server, {title}: {turn.prefilled_tokens} in {turn.seconds:.2f} s")


def measure_vision() -> None:
    canvas = PIL.Image.new("RGB", (512, 128), "white")
    PIL.ImageDraw.Draw(canvas).ellipse((10, 10, 118, 118), fill="red")
    question = "Describe this image.<end_of_utterance>\nAssistant:"
    prompts = {
        title: [f"<|im_start|>User: {text}", Image(canvas), question]
        for title, text in edited_texts(2000).items()
    }
    model, projector = converted_smolvlm()
    with load(model, mmproj=projector) as llm:
        print_table(compare(llm, prompts))


def measure_hybrid() -> None:
    prompts = {"": (original := random_prompt("hybrid", 4000, seed=0))}
    for start in (400, 2000, 3000):
        edit = random_prompt("hybrid", 200, seed=start)
        prompts[f"180 tokens replaced by 200, at {start:,}"] = [
            *original[:start],
            *edit,
            *original[start + 180 :],
        ]
    with load(shaped_model("hybrid")) as llm:
        print(f"Nothing cached: {describe_cost([llm.generate(original, max_tokens=1)])}")
        llm.erase_slot(0)
        print_table(compare(llm, prompts, has_meaning=False))


if __name__ == "__main__":
    run_stages(
        __doc__,
        {
            "dense": measure_dense,
            "nope": lambda: measure_text("HuggingFaceTB/SmolLM3-3B:Q4_K_M"),
            "vision": measure_vision,
            "hybrid": measure_hybrid,
        },
    )
