"""A change near the end of a raw prompt, on models that can only resume from checkpoints."""

import pytest

from paceline import LLM
from support.kv_cache import GREEDY, UNTRIMMABLE, text
from support.tiny_models import words

PROMPT = text(918)


def with_new_end(prompt, count):
    return [*prompt[:-count], *words(count, count)]


@pytest.mark.parametrize("through", ["slot", "ram", "slot file"])
@pytest.mark.parametrize("count", [3, 20, 100])
@pytest.mark.parametrize("kind", UNTRIMMABLE)
def test_a_changed_end_costs_at_most_eight_times_its_length(
    tiny, cold, tmp_path, kind, count, through
):
    with LLM(tiny(kind), parallel=1) as llm:
        llm.generate(PROMPT, **GREEDY)
        if through == "ram":
            llm.generate(text(99, 9), max_tokens=1)
        if through == "slot file":
            llm.save_slot(0, tmp_path / "slot")
            llm.erase_slot(0)
            llm.restore_slot(0, tmp_path / "slot")
        stats = cold.check(kind, llm, with_new_end(PROMPT, count))
    assert len(PROMPT) - stats.cached_tokens <= 8 * count


@pytest.mark.parametrize("kind", UNTRIMMABLE)
def test_typing_costs_a_few_tokens_each_time_even_with_few_checkpoints(tiny, cold, kind):
    with LLM(tiny(kind), parallel=1, ctx_checkpoints=8) as llm:
        llm.generate(prompt := text(300), **GREEDY)
        for keystroke in range(30):
            prompt = [*prompt[:-2], *words(3, keystroke + 1)]
            assert len(prompt) - cold.check(kind, llm, prompt).cached_tokens <= 24


@pytest.mark.parametrize("kind", UNTRIMMABLE)
def test_a_few_tokens_after_a_long_reply_can_change(tiny, cold, kind):
    with LLM(tiny(kind), parallel=1, spec_type="none") as llm:
        reply = llm.generate(text(50), temperature=0, max_tokens=300)
        llm.generate(prompt := [*text(50), *reply.token_ids, *words(4, 7)], max_tokens=100)
        assert len(prompt) - cold.check(kind, llm, with_new_end(prompt, 3)).cached_tokens <= 5
