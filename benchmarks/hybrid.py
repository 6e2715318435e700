"""Speculation on a hybrid model, against plain decoding and llama-server.

    .venv/bin/python -m benchmarks.hybrid

The model has half the layers and vocabulary of Qwen3.5-0.8B, and random weights. It strings eight
words together in no order, so real drafters do poorly; scripted ones show the other cases.
"""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.heats import Journal, rate
from benchmarks.llama_server import Server
from benchmarks.race import Useless
from benchmarks.sweep import THREADS
from paceline import LLM, Draft, Drafter, Guess
from paceline.bench.contenders import Contender, Local, Peer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny_models import write_model

PAIRS, TOKENS, CONTEXT = 21, 128, 2048
FORMS = {"snapshots": {}, "replay": {"kv_unified": False}}


def write_hybrid(folder: Path, width: int, layers: int, padding: int) -> Path:
    return write_model(
        folder / f"hybrid-{width}.gguf",
        "qwen35",
        width=width,
        layers=layers,
        state=(128, width // 64),
        weight_type="Q4_0",
        context_length=32768,
        controls=["<|im_start|>", "<|im_end|>"],
        added=["<think>", "</think>", "<tool_response>", "</tool_response>"],
        padding=padding,
        tied=True,
    )


class Knowing(Drafter):
    """Has the replies beforehand, and is right four times in five."""

    def __init__(self, model: Path, prompts: Sequence[str]) -> None:
        with LLM(model, spec_type="none", ctx_size=CONTEXT) as llm:
            turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
            tokens = [tuple(llm.tokenize(llm.apply_template(turn))) for turn in turns]
            replies = llm.generate_many(tokens, max_tokens=TOKENS, temperature=0)
        self._replies = {key: reply.token_ids for key, reply in zip(tokens, replies, strict=True)}

    def propose(self, drafts: Sequence[Draft]) -> list[Guess]:
        guesses = []
        for request, tokens in drafts:
            prompt, position = tuple(tokens[: request.prompt_length].tolist()), len(tokens)
            token = self._replies[prompt][position - request.prompt_length]
            guesses.append(Guess(token ^ (hash((prompt, position)) % 5 == 0), 0.8))
        return guesses


def compare(model: Path, prompts: list[str], width: int, temperature: float, **options: Any) -> str:
    """The median ratio to plain decoding, for each form of rollback."""

    def enter(resources: ExitStack) -> dict[str, Contender]:
        def load(**own: Any) -> Contender:
            llm = LLM(model, threads=THREADS, ctx_size=CONTEXT, **own)
            return Local(resources.enter_context(llm))

        contenders = {form: load(**options, **own) for form, own in FORMS.items()}
        return contenders | {
            f"{form}, plain": load(spec_type="none", **own) for form, own in FORMS.items()
        }

    groups = [prompts[i * width : (i + 1) * width] for i in range(PAIRS)]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_tokens": TOKENS, "temperature": temperature}
        heats = Journal(Path(folder, "journal")).heats("heat", enter, groups, **settings)
    assert all(
        heat[form]["text"] == heat[f"{form}, plain"]["text"] for heat in heats for form in FORMS
    )
    ratios = (
        statistics.median(rate([heat], form) / rate([heat], f"{form}, plain") for heat in heats)
        for form in FORMS
    )
    return " | ".join(
        [f"{rate(heats, 'snapshots, plain'):.0f}", *(f"{ratio:.2f}" for ratio in ratios)]
    )


def against_the_peer(model: Path, prompts: list[str]) -> None:
    def enter(resources: ExitStack) -> dict[str, Contender]:
        ours = resources.enter_context(LLM(model, threads=THREADS, ctx_size=CONTEXT))
        contenders: dict[str, Contender] = {"Paceline": Local(ours)}
        for flags in ("-fa on", "-fa off", "--spec-type ngram-simple", "--spec-type ngram-mod"):
            peer = closing(Server(model, [*flags.split(), "-cram", "0"], THREADS, CONTEXT))
            contenders[f"llama-server {flags}"] = Peer(resources.enter_context(peer).url)
        return contenders

    with tempfile.TemporaryDirectory() as folder:
        groups, settings = [[each] for each in prompts], {"max_tokens": TOKENS, "temperature": 0}
        heats = Journal(Path(folder, "journal")).heats("heat", enter, groups, **settings)
    for name in heats[0]:
        print(f"{name}: {rate(heats, name):.0f} tokens a second")


def main() -> None:
    prompts = [f"Tell me about the year {1500 + 7 * i}." for i in range(4 * PAIRS)]
    with tempfile.TemporaryDirectory() as folder:
        model = write_hybrid(Path(folder), width=1024, layers=12, padding=120_000)
        knowing = {"drafters": [Knowing(model, prompts)], "spec_type": "none"}
        cases = {
            "The default drafters": (1, 0, {}),
            "At temperature 1.5": (1, 1.5, {}),
            "4 concurrent requests": (4, 0, {}),
            "A useless drafter": (1, 0, {"drafters": [Useless()], "spec_type": "none"}),
            "The target as its own drafter": (1, 0, {"spec_draft_model": model}),
            "A drafter that is right 4 times in 5": (1, 0, knowing),
            "The same, 4 concurrent requests": (4, 0, knowing),
        }
        print("| Case | Plain, tokens a second | Snapshots | Replay |\n|---|--:|--:|--:|")
        for title, (width, temperature, options) in cases.items():
            print(f"| {title} | {compare(model, prompts, width, temperature, **options)} |")
        against_the_peer(model, prompts[:5])


if __name__ == "__main__":
    main()
