"""Interleaved measurements that survive an interruption."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paceline.bench.contenders import Contender
from scripts.host import say

Heat = dict[str, dict[str, Any]]
"""By contender, the sums over the prompts that it was given at once."""
Entrants = Callable[[ExitStack], Mapping[str, Contender]]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def remember(self, key: str, measure: Callable[[], Any]) -> Any:
        if key not in self._entries:
            say(key)
            self._entries[key] = measure()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial = self._path.with_suffix(".partial")
            partial.write_text(json.dumps(self._entries, indent=1))
            partial.replace(self._path)
        return self._entries[key]

    def heats(
        self, title: str, enter: Entrants, groups: Sequence[Sequence[str]], **settings: Any
    ) -> list[Heat]:
        """Every contender runs a group of prompts before any runs the next. Only whole heats are
        kept, so both sides of a ratio always come from the same minutes."""
        with ExitStack() as resources:
            contenders: dict[str, Contender] = {}

            def measure(index: int) -> Heat:
                if not contenders:
                    contenders.update(enter(resources))
                names = list(contenders)
                turn = index % len(names)
                return {
                    name: _run(contenders[name], groups[index], {"seed": 1, **settings})
                    for name in names[turn:] + names[:turn]
                }

            return [
                self.remember(f"{title}: {index + 1}", lambda index=index: measure(index))
                for index in range(len(groups))
            ]


def singly(prompts: Sequence[str]) -> list[list[str]]:
    return [[prompt] for prompt in prompts]


def _run(
    contender: Contender, prompts: Sequence[str], settings: Mapping[str, Any]
) -> dict[str, Any]:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        runs = list(pool.map(lambda prompt: contender(prompt, settings), prompts))
    return {
        "seconds": time.perf_counter() - started,
        "tokens": sum(run.tokens for run in runs),
        "decoded": sum(run.tokens - 1 for run in runs),
        "decode_seconds": sum(run.decode_seconds for run in runs),
        "prompt_tokens": sum(run.prompt_tokens for run in runs),
        "first_token_seconds": sum(run.first_token_seconds for run in runs),
        "text": "".join(run.text for run in runs),
    }


_RATES = {
    "decode": ("decoded", "decode_seconds"),
    "prompt": ("prompt_tokens", "first_token_seconds"),
    "total": ("tokens", "seconds"),
}


def rate(heats: Sequence[Heat], name: str, kind: str = "decode") -> float:
    """Tokens a second."""
    tokens, seconds = (sum(heat[name][field] for heat in heats) for field in _RATES[kind])
    return tokens / seconds
