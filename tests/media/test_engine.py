"""Images and audio in the engine: positions, speculation, batching and the caches."""

import asyncio
import contextlib
import functools
import io
import threading
from unittest import mock

import PIL.Image
import pytest
import soundfile

from paceline import (
    LLM,
    AsyncLLM,
    Audio,
    GenerationError,
    Image,
    ModelError,
    PromptError,
    PromptTooLongError,
)
from paceline.media.images import decode_image
from paceline.native import projector
from paceline.sampling.filters import log_softmax
from support.kv_cache import GREEDY, held_up, logprobs, text
from support.projectors import KINDS, clip, picture, reference_logits, write_pair, write_projector
from support.scripted import outcome, together
from support.tiny_models import words

LONG = GREEDY | {"max_tokens": 24}
PLAIN = LONG | {"spec_n_max": 0, "cache_prompt": False}
SHIFTING = {"n_cache_reuse": 8}


def source(kind, seed=0):
    return clip(seed) if kind == "audio" else picture(seed)


def media_item(kind, seed=0):
    file = io.BytesIO()
    if kind == "audio":
        soundfile.write(file, clip(seed), 16_000, "PCM_32", format="WAV")
        return Audio(file.getvalue())
    PIL.Image.fromarray(picture(seed)).save(file, "PNG")
    return Image(file.getvalue())


def prompt(kind, make=media_item, seeds=(0, 1)):
    return [text(40), make(kind, seeds[0]), words(5, 1), make(kind, seeds[1]), words(9, 2)]


@contextlib.contextmanager
def spy_on_encoder(**behaviour):
    encode = projector.mtmd.mtmd_encode_chunk
    with mock.patch.object(projector.mtmd, "mtmd_encode_chunk", wraps=encode, **behaviour) as spy:
        yield spy


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return functools.cache(
        lambda kind, **options: write_pair(tmp_path_factory.mktemp(kind), kind, **options)
    )


@pytest.fixture(scope="module")
def load(pair):
    return lambda kind, **options: LLM(pair(kind)[0], mmproj=pair(kind)[1], **options)


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def llm(load, pair, kind):
    drafting = {"spec_draft_model": pair(kind, noise=0.03)[0], "spec_adaptive": False}
    with load(kind, **drafting) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(llm, kind):
    return llm.generate(prompt(kind), **PLAIN)


def test_logits_match_libmtmd_after_the_prompt_and_while_decoding(pair, kind, expected):
    for step in (0, 7):
        parts = prompt(kind, source)
        parts[-1] += expected.token_ids[:step]
        wanted = log_softmax(reference_logits(*pair(kind), parts))
        for entry in expected.logprobs[step].top_logprobs:
            assert entry.logprob == pytest.approx(wanted[entry.id], abs=0.03)
    assert "media encoder" in expected.stats.inexact_reason


def test_drafts_and_batching_change_nothing(llm, kind, expected):
    prompts = [text(30, 5), prompt(kind), prompt(kind, seeds=(1, 0)), [text(3), media_item(kind)]]
    alone = [llm.generate(each, **PLAIN) for each in prompts]
    together = llm.generate_many(prompts, **LONG)
    assert list(map(outcome, together)) == list(map(outcome, alone))
    assert outcome(alone[1]) == outcome(expected) != outcome(alone[2])
    assert all(reply.stats.draft_accepted_tokens for reply in together)
    assert together[0].stats.exact


def test_a_follow_up_prefills_only_what_is_new(llm, kind):
    first = llm.generate(prompt(kind), **LONG)
    follow_up = [*prompt(kind), first.token_ids, words(6, 3)]
    second = llm.generate(follow_up, **LONG)
    assert second.stats.cached_tokens >= first.stats.prompt_tokens - 1
    assert second.stats.draft_accepted_tokens
    assert outcome(second) == outcome(llm.generate(follow_up, **PLAIN))


def test_each_media_item_is_encoded_once_and_never_confused_with_another(llm, kind):
    with spy_on_encoder() as spy:
        for seeds in [(2, 3), (2, 4), (3, 2)]:
            reply = llm.generate(prompt(kind, seeds=seeds), **LONG)
            assert outcome(reply) == outcome(llm.generate(prompt(kind, seeds=seeds), **PLAIN))
    assert spy.call_count == 3


def test_a_disk_cache_hit_needs_no_second_encoding(load, kind, expected, tmp_path):
    with load(kind, prompt_cache_dir=tmp_path) as llm:
        llm.generate(prompt(kind), **LONG)
    with load(kind, prompt_cache_dir=tmp_path) as llm, spy_on_encoder() as spy:
        reply = llm.generate(prompt(kind), **LONG)
    assert reply.stats.cached_tokens == reply.stats.prompt_tokens - 1
    assert (spy.call_count, outcome(reply)) == (0, outcome(expected))


def test_small_batches_a_small_context_and_context_shift_change_nothing(load, kind, expected):
    with load(kind, ubatch_size=16 if kind == "gemma3" else 5, ctx_size=256) as llm:
        prompts = [prompt(kind, seeds=(5, 6)), [text(9, 4), *prompt(kind)], prompt(kind)]
        assert outcome(llm.generate_many(prompts, **LONG)[-1]) == outcome(expected)
        shifted = llm.generate(prompt(kind), temperature=0, max_tokens=200, context_shift=True)
    assert shifted.stats.dropped_tokens
    assert (len(shifted.token_ids), shifted.token_ids[:24]) == (200, expected.token_ids)


def test_media_after_an_edit_are_shifted_and_not_encoded_again(load, kind):
    """The new item follows the shifted tokens at once, while another request is decoding."""
    rest = prompt(kind)[1:]
    edited = [text(10), words(7, 8), *rest, media_item(kind, 2), words(4, 9)]
    with load(kind, media_cache_mib=0) as llm:
        llm.generate([text(40), *rest], max_tokens=0)
        with spy_on_encoder() as spy:
            neighbour, edit = together(llm, [(text(9, 5), {}), (edited, SHIFTING)], **LONG)
            assert edit.result().stats.moved_tokens >= 5 + 8 + 2 * 4
        assert spy.call_count == (2 if kind in ("llava", "audio") else 1)
        assert outcome(neighbour.result()) == outcome(llm.generate(text(9, 5), **PLAIN))


@pytest.mark.parametrize("kind", ["llava", "qwen2vl"])
def test_a_shifted_image_has_the_positions_of_a_new_one(pair, kind):
    """With one layer, KV cells depend only on their input and position."""
    model, mmproj = pair(kind, layers=1)
    rest = [words(9, 3), *prompt(kind)[1:]]
    edited = [text(10), media_item(kind, 2), words(3, 8), *rest, words(2, 9)]
    with LLM(model, mmproj=mmproj) as llm:
        llm.generate([text(40), *rest], max_tokens=1)
        reply, expected = llm.generate(edited, **LONG, **SHIFTING), llm.generate(edited, **PLAIN)
    assert reply.stats.prompt_tokens - reply.stats.cached_tokens <= 26 + 3 + 2
    assert logprobs(reply) == pytest.approx(logprobs(expected), abs=0.02)


def test_a_slot_that_ends_in_media_is_saved_and_resumed(load, kind, expected, tmp_path, caplog):
    with load(kind) as llm, spy_on_encoder() as spy:
        with held_up():
            stream = llm.stream(prompt(kind), **LONG)
            spy.side_effect = lambda *_: stream.cancel() or mock.DEFAULT
        cancelled = stream.result()
        assert cancelled.finish_reason == "cancelled"
        assert 40 < llm.save_slot(cancelled.stats.slot, tmp_path / "slot").tokens < 70
        llm.restore_slot(3, tmp_path / "slot")
        assert outcome(llm.generate(prompt(kind), **LONG, id_slot=3)) == outcome(expected)
    assert not caplog.records


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_a_trained_head_drafts_on_after_an_image(load, tiny, head):
    with load(
        "llava", spec_draft_model=tiny(head), spec_type=f"draft-{head}", spec_adaptive=False
    ) as llm:
        for tail in ([], words(4, 7)):
            reply = llm.generate([*prompt("llava"), tail], **LONG)
            assert reply.stats.draft_tokens > 20
            assert outcome(reply) == outcome(llm.generate([*prompt("llava"), tail], **PLAIN))


def test_media_cached_with_another_projector_is_a_cache_miss(pair, load, tmp_path):
    with load("llava", prompt_cache_dir=tmp_path) as llm:
        llm.generate(prompt("llava"), **GREEDY)
    other = write_projector(tmp_path / "other.gguf", "llava", seed=1)
    with LLM(pair("llava")[0], mmproj=other, prompt_cache_dir=tmp_path) as llm:
        assert llm.generate(prompt("llava"), **GREEDY).stats.cached_tokens == 40


def test_encodings_are_evicted_beyond_their_budget(load):
    with load("llava", media_cache_mib=0) as llm, spy_on_encoder() as spy:
        for _ in range(2):
            llm.generate(prompt("llava"), **PLAIN)
    assert spy.call_count == 4


def test_a_failed_encoding_ends_only_its_own_request(load):
    with load("llava") as llm:
        wanted = llm.generate(text(20), **PLAIN)
        with spy_on_encoder(return_value=1):
            replies = llm.generate_many([text(20), prompt("llava")], return_errors=True, **LONG)
        assert outcome(replies[0]) == outcome(wanted)
        assert isinstance(replies[1], GenerationError)
        assert len(llm.generate(prompt("llava"), **LONG).token_ids) == 24


@pytest.mark.parametrize(("height", "width"), [(300, 400), (900, 1200), (24, 6000)])
def test_an_image_of_more_tokens_than_a_batch_holds_is_scaled_to_fit(load, height, width):
    parts = [Image(PIL.Image.fromarray(picture(0, height, width))), words(3)]
    with load("gemma4") as llm:
        reply = llm.generate(parts, max_tokens=2, temperature=0)
    with load("gemma4", ubatch_size=1200) as llm:
        whole = llm.generate(parts, max_tokens=2, temperature=0)
    assert len(reply.token_ids) == 2
    assert 256 < reply.stats.prompt_tokens - 5 <= 512 < whole.stats.prompt_tokens - 5


def test_media_that_a_model_cannot_take_are_refused(load, pair):
    with LLM(pair("llava")[0]) as llm, pytest.raises(PromptError, match="only text"):
        llm.generate(prompt("llava"))
    with load("audio") as llm, pytest.raises(PromptError, match="takes audio, but"):
        llm.generate(prompt("llava"))
    with load("gemma3", ubatch_size=8) as llm, pytest.raises(PromptError, match="ubatch_size"):
        llm.generate(prompt("gemma3"))
    with load("llava", ctx_size=256, image_max_pixels=1000) as llm:
        assert llm.info.modalities == ("text", "image")
        for parts, error, reason in [
            (prompt("audio"), PromptError, "takes images, but"),
            ([Image(media_item("llava").data[:60])], PromptError, "image"),
            ([Image(PIL.Image.new("RGB", (40, 40)))], PromptError, "image_max_pixels"),
            ([media_item("llava")] * 100, PromptTooLongError, "no room"),
            ([media_item("llava"), -5], PromptError, "not in the vocabulary"),
        ]:
            with pytest.raises(error, match=reason):
                llm.generate(parts)
        assert llm.generate(media_item("llava"), **GREEDY).stats.prompt_tokens == 17


def test_a_single_sample_of_audio_is_accepted(load):
    soundfile.write(file := io.BytesIO(), [0.5], 16_000, format="WAV")
    with load("audio") as llm:
        assert llm.generate(Audio(file.getvalue()), **GREEDY).token_ids


def test_asyncio_decodes_media_off_its_loop(pair):
    threads = []

    def decode(*arguments):
        threads.append(threading.current_thread())
        return decode_image(*arguments)

    async def main():
        async with AsyncLLM(pair("llava")[0], mmproj=pair("llava")[1], **GREEDY) as llm:
            await llm.generate(media_item("llava", 0))
            await llm.chat([{"role": "user", "content": media_item("llava", 1)}])
            await llm.generate_many([media_item("llava", 2)])

    with mock.patch("paceline.inputs.media.decode_image", decode):
        asyncio.run(main())
    assert len(threads) == 3
    assert threading.current_thread() not in threads


def test_a_projector_that_does_not_fit_is_refused(pair, tmp_path):
    model, good = pair("llava")
    (tmp_path / "cut.gguf").write_bytes(good.read_bytes()[:-100])
    for path, reason in [
        (write_projector(tmp_path / "wide.gguf", "llava", width=128), "wide.gguf does not fit"),
        (model, "not a projector"),
        (write_projector(tmp_path / "tiling.gguf", "idefics3"), "tokens that the vocabulary lacks"),
        (tmp_path / "cut.gguf", "truncated"),
    ]:
        with pytest.raises(ModelError, match=reason):
            LLM(model, mmproj=path)


def test_the_projector_is_that_of_the_file_that_hf_file_names(tmp_path):
    write_pair(tmp_path / "first", "llava")[1].unlink()
    model, _ = write_pair(tmp_path / "second", "llava")
    with LLM(tmp_path, hf_file=f"second/{model.name}") as llm:
        assert (llm.info.path, llm.info.modalities) == (model, ("text", "image"))


def test_a_projector_beside_the_model_is_used_unless_it_is_declined_or_broken(tmp_path, caplog):
    _, beside = write_pair(tmp_path, "llava")
    with LLM(tmp_path) as found, LLM(tmp_path, mmproj_auto=False) as declined:
        assert (found.info.modalities, declined.info.modalities) == (("text", "image"), ("text",))
    write_projector(beside, "llava", width=128)
    with LLM(tmp_path) as llm:
        assert llm.info.modalities == ("text",)
    assert "does not fit" in caplog.text
