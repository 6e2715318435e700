"""KV shifting, after an edit of the prompt and when the context is full."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import LLM, CacheError, PromptTooLongError
from paceline.kv_cache import prefix_cache, shifting
from paceline.kv_cache.conversation import KVShift
from paceline.kv_cache.shifting import find_shifts
from paceline.native.memory import Memory
from support.kv_cache import GREEDY, KINDS, logprobs, passes, text, tokens_in
from support.scripted import outcome, plain, together
from support.tiny_models import words

HEAD, FIRST, SECOND, END = text(70), words(80, 1), words(90, 2), words(5, 3)
OLD = [*HEAD, *words(20, 4), *FIRST, *words(10, 5), *SECOND]
EDITS = {
    "deleted": [*HEAD, *FIRST, *SECOND, *END],
    "inserted": [*HEAD, *words(50, 6), *FIRST, *words(30, 7), *SECOND, *END],
    "both": [*HEAD, *words(3, 6), *FIRST, *words(60, 7), *SECOND, *END],
}
EDITED = EDITS["both"]
LONG = text(1320)
SHIFTABLE = ["llama", "gemma3", "qwen35", "granitehybrid"]
SHIFTING = {**GREEDY, "n_cache_reuse": 16}


def edit(prompt, start):
    """Replace 70 tokens with 50 others."""
    return [*prompt[:start], *words(50, start), *prompt[start + 70 :]]


@pytest.fixture(scope="module")
def shallow(tiny):
    """A one-layer model, whose KV entries depend only on their token and position.

    So shifting them is exact up to rounding, and any larger difference is a fault.
    """
    return tiny(layers=1)


@given(
    old=st.lists(st.integers(0, 2), max_size=60),
    new=st.lists(st.integers(0, 2), max_size=60),
    start=st.integers(0, 5),
    min_length=st.integers(1, 5),
)
def test_shifts_are_common_runs_in_order(old, new, start, min_length):
    source_end = target_end = start
    for source, target, length in find_shifts(np.array(old), np.array(new), start, min_length):
        assert source >= source_end and target >= target_end and length >= min_length
        source_end, target_end = source + length, target + length
        assert old[source:source_end] == new[target:target_end]


@pytest.mark.parametrize("options", [{}, {"kv_unified": False}, {"flash_attn": "off"}], ids=str)
@pytest.mark.parametrize("name", EDITS)
def test_only_the_edit_is_prefilled(shallow, name, options):
    prompt = EDITS[name]
    with LLM(shallow, spec_type="none", ubatch_size=16, **options) as llm:
        expected = plain(llm, prompt, **GREEDY)
        llm.erase_slot(expected.stats.slot)
        llm.generate(OLD, max_tokens=1)
        with passes(shallow) as seen:
            reply = llm.generate(prompt, **SHIFTING)
    assert (reply.stats.cached_tokens, reply.stats.moved_tokens) == (240, 170)
    assert tokens_in(seen) == len(prompt) - 240 + 5
    assert "KV shifting" in reply.stats.inexact_reason or "flash_attn" in options
    assert reply.token_ids == expected.token_ids
    np.testing.assert_allclose(logprobs(reply), logprobs(expected), atol=0.02)


@pytest.mark.parametrize("through", ["slot", "ram", "disk", "slot file"])
def test_shifted_tokens_stay_inexact_in_every_tier(tiny, cold, tmp_path, through):
    options = {"parallel": 1, "prompt_cache_dir": tmp_path if through == "disk" else None}
    with LLM(tiny(), **options) as first, LLM(tiny(), **options) as second:
        first.generate(OLD, max_tokens=1)
        first.generate(EDITED, **SHIFTING)
        llm = first if through in ("slot", "ram") else second
        if through == "ram":
            first.generate(text(99, 9), max_tokens=1)
        if through == "slot file":
            first.save_slot(0, tmp_path / "slot")
            second.restore_slot(0, tmp_path / "slot")
        if llm is second:
            first.close()
        again = llm.generate([*EDITED, 300], **SHIFTING).stats
        assert (again.cached_tokens, again.moved_tokens, again.exact) == (len(EDITED), 0, False)
        assert cold.check("llama", llm, [*EDITED, 300]).cached_tokens == len(HEAD) + 3


def test_the_conversation_before_the_edit_is_still_there_and_exact(tiny, cold):
    with LLM(tiny(), parallel=1) as llm:
        llm.generate(OLD, max_tokens=1)
        assert llm.generate(EDITED, **SHIFTING).stats.moved_tokens == 170
        assert cold.check("llama", llm, [*OLD, 300]).cached_tokens == len(OLD)


@pytest.mark.parametrize("kind", SHIFTABLE)
def test_a_shift_leaves_other_requests_exact(tiny, cold, kind):
    """One of the other requests shares the very tokens that the edit shifts."""
    with LLM(tiny(kind), spec_adaptive=False, ubatch_size=16) as llm:
        llm.generate(OLD, max_tokens=1)
        neighbours = [[*OLD[:150], *words(30, 8)], text(40, 9)]
        requests = [(prompt, {"max_tokens": 50}) for prompt in neighbours]
        *streams, edited = together(llm, [*requests, (EDITED, SHIFTING)], **GREEDY)
        assert edited.result().stats.moved_tokens >= len(SECOND)
        for prompt, stream in zip(neighbours, streams, strict=True):
            assert outcome(stream.result()) == outcome(cold.reply(kind, prompt, max_tokens=50))


@pytest.mark.parametrize("through", ["slot", "ram", "disk"])
@pytest.mark.parametrize("kind", SHIFTABLE)
def test_an_edit_of_a_long_prompt_costs_little_on_every_kind_of_model(
    tiny, cold, tmp_path, kind, through
):
    options = {"parallel": 1, "prompt_cache_dir": tmp_path if through == "disk" else None}
    with LLM(tiny(kind), **options) as first, LLM(tiny(kind), **options) as second:
        first.generate(LONG, **SHIFTING)
        if through == "ram":
            first.generate(text(99, 9), max_tokens=1)
        if through == "disk":
            first.close()
        llm = second if through == "disk" else first
        stats = llm.generate(edited := edit(LONG, 600), **SHIFTING).stats
        assert (stats.moved_tokens, stats.exact) == (1320 - 670 - 1, False)
        assert stats.cached_tokens - stats.moved_tokens >= 512
        # The checkpoints have moved too, so an edit among the shifted tokens is as cheap.
        stats = llm.generate(twice := edit(edited, 1100), **SHIFTING).stats
        assert stats.moved_tokens and stats.prompt_tokens - stats.cached_tokens < 256 + 60
        assert cold.check(kind, llm, twice).cached_tokens >= 650
        assert cold.check(kind, llm, LONG).cached_tokens == len(LONG) - 1


@pytest.mark.parametrize("kind", SHIFTABLE)
def test_a_shift_by_nothing_gives_the_same_logits(tiny, cold, kind):
    shift = mock.patch.object(shifting, "find_shifts", return_value=[KVShift(300, 300, 1019)])
    with LLM(tiny(kind), parallel=1) as llm:
        llm.generate(LONG, **SHIFTING)
        with shift, mock.patch.object(prefix_cache, "common_prefix", return_value=260):
            reply = llm.generate(LONG, **SHIFTING)
    assert reply.stats.moved_tokens == 1019
    assert outcome(reply) == outcome(cold.reply(kind, LONG))


@pytest.mark.parametrize(
    ("kind", "drafter"),
    [*((kind, "model") for kind in SHIFTABLE), ("qwen35", "replay"), ("qwen35", "mtp")],
)
def test_drafts_do_not_change_the_reply_after_an_edit(tiny, kind, drafter):
    path, options = tiny(kind, mtp=int(drafter == "mtp")), SHIFTING | {"max_tokens": 40}
    drafts = {
        "model": {"spec_draft_model": tiny(kind, noise=0.03)},
        "replay": {"spec_draft_model": tiny(kind, noise=0.03), "kv_unified": False},
        "mtp": {"spec_type": "draft-mtp"},
    }
    replies = []
    for settings in ({"spec_type": "none"}, {**drafts[drafter], "spec_adaptive": False}):
        with LLM(path, ctx_size=8192, **settings) as llm:
            llm.generate(LONG, **options)
            replies.append(llm.generate(edit(LONG, 600), **options))
    assert replies[1].stats.moved_tokens == 649 and replies[1].stats.drafts > 0
    assert outcome(replies[0]) == outcome(replies[1])


@pytest.mark.parametrize("step", ["copy_range", "append_range"])
@pytest.mark.parametrize("kind", SHIFTABLE)
def test_a_refused_shift_falls_back_to_an_exact_prefill(tiny, cold, kind, step):
    with LLM(tiny(kind)) as llm:
        llm.generate(LONG, **SHIFTING)
        with mock.patch.object(Memory, step, side_effect=CacheError("Refused.")) as refusal:
            stats = cold.check(kind, llm, edit(LONG, 600), n_cache_reuse=16)
        assert refusal.called and stats.moved_tokens == 0 and stats.cached_tokens >= 512
        assert cold.check(kind, llm, LONG).cached_tokens == len(LONG) - 1


def test_without_memory_for_the_copies_the_tokens_are_prefilled(tiny, cold, caplog):
    with LLM(tiny()) as llm, mock.patch.object(shifting, "available_memory", return_value=1000):
        llm.generate(OLD, max_tokens=1)
        assert cold.check("llama", llm, EDITED, n_cache_reuse=16).cached_tokens == len(HEAD)
    assert "no memory for KV shifting" in caplog.text


@pytest.mark.parametrize(
    ("kind", "shape", "reason"),
    [
        ("mamba", {}, "none would see an edit"),
        ("gemma3", {"layers": 1}, "none would see an edit"),
        ("gpt2", {}, "a rotation cannot change"),
    ],
)
def test_tokens_that_cannot_be_shifted_are_prefilled(tiny, kind, shape, reason, caplog):
    with LLM(tiny(kind, **shape)) as llm:
        llm.generate(OLD, max_tokens=1)
        reply = llm.generate(EDITED, **SHIFTING)
        assert (reply.stats.moved_tokens, reply.stats.exact) == (0, True)
        assert outcome(reply) == outcome(plain(llm, EDITED, **GREEDY))
    assert caplog.text.count("KV shifting is off") == 1 and reason in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_goes_on_past_a_full_context_with_or_without_drafts(tiny, kind):
    options = {**GREEDY, "max_tokens": 300, "context_shift": True, "n_keep": 9}
    drafts = {"spec_draft_model": tiny(kind, noise=0.03), "spec_adaptive": False}
    with LLM(tiny(kind), ctx_size=128, **drafts) as llm:
        reply, expected = llm.generate(text(50), **options), plain(llm, text(50), **options)
        unshifted = plain(llm, text(50), **options | {"context_shift": False})
        with pytest.raises(PromptTooLongError):
            llm.generate(text(200), **options)
    assert (reply.stats.dropped_tokens, reply.stats.stop_reason) == (4 * 59, "limit")
    assert reply.stats.acceptance_by_drafter["lookup"].offered > 0
    assert reply.stats.exact == (kind == "mamba")
    assert outcome(reply) == outcome(expected)
    assert reply.logprobs[:78] == unshifted.logprobs


@pytest.mark.parametrize(
    ("options", "kept", "dropped"),
    [({}, 1, 63), ({"n_keep": -1}, 50, 39), ({"n_keep": 5, "n_discard": 20}, 6, 20)],
)
def test_a_shift_leaves_the_kept_tokens_and_the_tail(shallow, options, kept, dropped):
    with LLM(shallow, ctx_size=128, **GREEDY) as llm:
        reply = llm.generate(text(50), max_tokens=78 + 6, context_shift=True, **options)
        full = [*text(50), *reply.token_ids[:78]]
        expected = plain(llm, full[:kept] + full[kept + dropped :])
    assert reply.stats.dropped_tokens == dropped
    np.testing.assert_allclose(logprobs(reply)[78:], logprobs(expected), atol=0.02)


def test_several_replies_shift_in_one_small_context(tiny):
    options = {**GREEDY, "max_tokens": 500, "context_shift": True, "n_keep": 999}
    with LLM(tiny(), ctx_size=256, spec_adaptive=False) as llm:
        prompts = [[*text(100), 300 + index] for index in range(3)]
        assert [len(r.token_ids) for r in llm.generate_many(prompts, **options)] == [500] * 3


@pytest.mark.parametrize(
    ("kind", "length", "dropped"),
    [("qwen35", 100, 999), ("granitehybrid", 100, 999), ("mamba", 250, 0)],
)
def test_a_context_shift_that_rolls_back_computes_the_tokens_that_were_kept(
    tiny, cold, kind, length, dropped
):
    prompt, shift = text(length), {"context_shift": True, "n_keep": -1, "n_discard": dropped}
    with LLM(tiny(kind), ctx_size=256, parallel=1) as llm:
        reply = llm.generate(prompt, **GREEDY | shift | {"max_tokens": 256 - length + 2})
        left = prompt + reply.token_ids[reply.stats.dropped_tokens :]
        assert reply.stats.dropped_tokens
        assert cold.check(kind, llm, left, max_tokens=1).cached_tokens >= length


@pytest.mark.parametrize("kind", SHIFTABLE)
def test_a_conversation_that_lends_its_tokens_stays_cached(tiny, cold, kind):
    document = words(400, 1)
    lender, borrower = text(300, 2) + document, text(100, 4) + document + words(20, 5)
    with LLM(tiny(kind), cache_ram=0) as llm:
        llm.generate(lender, **SHIFTING)
        assert llm.generate(borrower, **SHIFTING).stats.moved_tokens > 300
        assert cold.check(kind, llm, [*lender, 300]).cached_tokens >= len(lender) - 1


@pytest.mark.parametrize("kind", ["qwen35", "gemma3"])
def test_an_edit_in_a_long_reply_costs_little(tiny, cold, kind):
    with LLM(tiny(kind), parallel=1, spec_adaptive=False) as llm:
        reply = llm.generate(text(50), **SHIFTING | {"max_tokens": 1300})
        assert reply.stats.draft_accepted_tokens
        conversation = text(50) + reply.token_ids
        stats = llm.generate(edit(conversation, 1100), **SHIFTING).stats
        assert stats.prompt_tokens - stats.cached_tokens < 256 + 60
        assert cold.check(kind, llm, [*conversation[:700], 300]).cached_tokens > 700 - 256


def test_the_checkpoint_near_the_end_outlives_older_ones(tiny):
    with LLM(tiny("qwen35"), parallel=1, ctx_checkpoints=6) as llm:
        for length in range(200, 1300, 200):
            llm.generate(LONG[:length], max_tokens=1)
        stats = llm.generate([*LONG[: length - 3], 300, 301, 302], max_tokens=1).stats
    assert stats.cached_tokens == length - 8
