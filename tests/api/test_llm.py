import asyncio
import gc
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import paceline
from paceline import (
    LLM,
    AsyncLLM,
    BatchError,
    ClosedError,
    OptionError,
    PromptError,
    PromptTooLongError,
)
from paceline.engine.compute_thread import compute_thread
from support.scripted import outcome
from support.tiny_models import BOS, write_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), ctx_size=256, max_tokens=6, temperature=0) as llm:
        yield llm


@pytest.fixture
def endless(tiny):
    """A model whose replies go on until they are cancelled."""
    with LLM(tiny(context_length=32768), temperature=0) as llm:
        yield llm


def current_metrics(llm):
    """Read the metrics once the compute thread has done what is queued."""
    compute_thread.call(lambda: None)
    return llm.metrics


def test_a_real_chat_by_hub_name():
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", ctx_size=512, temperature=0) as llm:
        reply = llm.chat(QUESTION, max_tokens=60)
        assert "Paris" in reply.text
        assert "<|im_end|>" not in reply.text
        assert (reply.finish_reason, reply.stats.stop_reason) == ("stop", "eos")
        assert "".join(chunk.text for chunk in llm.stream_chat(QUESTION)) == reply.text
        assert [each.text for each in llm.chat_many([QUESTION] * 2)] == [reply.text] * 2

        turns = [*QUESTION, {"role": "assistant", "content": reply.text}, *QUESTION]
        cached = reply.stats.prompt_tokens + reply.stats.generated_tokens - 1
        assert llm.chat(turns, max_tokens=1).stats.cached_tokens == cached
        assert llm.detokenize(llm.tokenize("naïve 🙂 語")) == "naïve 🙂 語"


def test_text_and_token_ids_are_the_same_prompt(llm):
    tokens = llm.tokenize("the cat")
    assert tokens[0] == BOS
    assert llm.tokenize(llm.detokenize([BOS], special=True)) == [BOS]
    replies = llm.generate_many(["the cat", tokens, tuple(tokens), np.array(tokens)], logprobs=True)
    assert all(outcome(reply) == outcome(replies[0]) for reply in replies)


def test_a_random_seed_is_reported_and_repeats_the_reply(llm):
    options = {"temperature": 2, "max_tokens": 40}
    first, second = (llm.generate("a", **options) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert llm.generate("a", seed=first.seed, **options).token_ids == first.token_ids


def test_zero_tokens_only_fill_the_cache(llm):
    prompt = [BOS, *[305] * 40]
    reply = llm.generate(prompt, max_tokens=0)
    assert (reply.token_ids, reply.finish_reason) == ([], "length")
    assert llm.generate([*prompt, 300]).stats.cached_tokens == len(prompt)


def test_defaults_come_from_request_then_load_then_file(tmp_path):
    path = write_model(tmp_path / "greedy.gguf", metadata={"general.sampling.temp": 0.0})

    def is_greedy(load, request):
        with LLM(path, max_tokens=30, **load) as llm:
            return len({llm.generate("a", seed=seed, **request).text for seed in range(3)}) == 1

    assert is_greedy({}, {})
    assert not is_greedy({"temp": 3}, {"temperature": None})
    assert is_greedy({"temp": 3}, {"temperature": 0})


def test_logit_bias_takes_ids_texts_and_pairs(llm):
    token = llm.tokenize("the", add_special=False)[-1]
    for bias in (
        {token: 999},
        {str(token): 999},
        {np.int32(token): np.float32(999)},
        [[token, 999]],
    ):
        assert llm.generate("a", logit_bias=bias).token_ids == [token] * 6
    assert set(llm.generate("a", logit_bias={"the": 999}).token_ids) <= set(llm.tokenize("the"))


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([BOS] * 256, {}, PromptTooLongError, "256 tokens"),
        pytest.param("a b " * 100_000, {}, PromptTooLongError, "has at least", id="far too long"),
        ([BOS, 320], {}, PromptError, "Token id 320"),
        ([BOS, -1], {}, PromptError, "Token id -1"),
        ([2**70], {}, PromptError, "Token id"),
        ([1.5], {}, PromptError, "integer"),
        (QUESTION, {}, PromptError, "token ids"),
        (None, {}, PromptError, "string"),
        (b"bytes", {}, PromptError, "bytes"),
        ({BOS, 300}, {}, PromptError, "set"),
        ([], {}, PromptError, "empty"),
        ("\ud800", {}, PromptError, "Unicode"),
        ("a", {"temprature": 1}, OptionError, "did you mean 'temperature'"),
        ("a", {"top_p": 2}, OptionError, "top_p"),
        ("a", {"logit_bias": {320: 1}}, OptionError, "token id 320"),
        ("a", {"spec_type": "psychic"}, OptionError, "psychic"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_the_model_still_works(
    llm, prompt, options, error, message
):
    with pytest.raises(error, match=message):
        llm.stream(prompt, **options)
    assert len(llm.generate("a").token_ids) == 6


def test_one_bad_prompt_in_a_large_batch_loses_no_other_reply(llm):
    prompts = [[BOS, 270 + index % 40] for index in range(400)]
    expected = [llm.generate(prompt, max_tokens=2, logprobs=True) for prompt in prompts[:40]] * 10
    prompts[234] = [BOS, 9999]
    results = llm.generate_many(iter(prompts), max_tokens=2, logprobs=True, return_errors=True)
    assert isinstance(results.pop(234), PromptError)
    del expected[234]
    assert list(map(outcome, results)) == list(map(outcome, expected))


def test_a_batch_that_raises_still_returns_its_results(llm):
    with pytest.raises(BatchError, match="1 of 3 prompts failed, first at index 1") as caught:
        llm.chat_many([QUESTION, ["not messages"], QUESTION])
    first, error, last = caught.value.results
    assert isinstance(error, PromptError)
    assert first.token_ids == last.token_ids == llm.chat(QUESTION).token_ids
    with pytest.raises(PromptError, match="not one string"):
        llm.generate_many("abc")


def test_a_batch_is_read_lazily_and_reports_progress(llm, capsys):
    done, lookahead = [0], []

    def prompts():
        for index in range(50):
            lookahead.append(index - done[-1])
            yield "a"

    llm.generate_many(prompts(), progress=lambda count, total: done.append(count))
    assert max(lookahead) < 2 * llm.info.parallel
    assert done == list(range(51))
    llm.generate_many(["a"] * 3, progress=True)
    assert "3/3" in capsys.readouterr().err


def one_then(action):
    """Yield two prompts, and call `action` between them."""
    yield "a"
    action()
    yield "b"


def test_a_batch_whose_source_fails_keeps_its_replies(llm):
    with pytest.raises(BatchError, match="after 1 prompts: KeyError") as caught:
        llm.generate_many(one_then({}.popitem), return_errors=True)
    assert [reply.text for reply in caught.value.results] == [llm.generate("a").text]


def test_an_interrupted_batch_cancels_its_requests(endless):
    with pytest.raises(SystemExit):
        endless.generate_many(one_then(sys.exit))
    assert current_metrics(endless).requests_running == 0


@pytest.mark.parametrize("method", ["cancel", "close"])
def test_a_batch_that_is_cut_short_says_so(endless, method):
    with pytest.raises(BatchError, match="cancel") as caught:
        endless.generate_many(one_then(getattr(endless, method)))
    assert [reply.finish_reason for reply in caught.value.results] == ["cancelled"]


def test_a_dropped_stream_cancels_its_request(endless):
    for _ in endless.stream("a"):
        break
    assert current_metrics(endless).requests_running == 0


def test_threads_share_a_model(llm):
    prompts = [[BOS, 270 + index] for index in range(20)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda prompt: llm.generate(prompt, logprobs=True), prompts))
    assert list(map(outcome, replies)) == list(
        map(outcome, llm.generate_many(prompts, logprobs=True))
    )


def test_closing_ends_streams_and_refuses_further_use(endless):
    stream = endless.stream("a")
    endless.close()
    assert stream.result().finish_reason == "cancelled"
    for use in (endless.generate, endless.tokenize):
        with pytest.raises(ClosedError):
            use("a")


def test_a_model_lives_as_long_as_its_stream_and_no_longer(tiny):
    llm = LLM(tiny(), temperature=0)
    runtime, stream = llm._runtime, llm.stream("a", max_tokens=50)
    del llm
    gc.collect()
    assert len(stream.result().token_ids) == 50
    del stream
    gc.collect()
    with pytest.raises(ClosedError):
        runtime.tokenize("a", True)


def test_a_program_may_exit_in_mid_reply(tiny):
    program = (
        "import sys, paceline; s = paceline.LLM(sys.argv[1]).stream('a', ignore_eos=True); next(s)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tiny(context_length=32768)], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_async_api_mirrors_the_blocking_one(llm, tiny):
    async def prompts():
        yield "a"
        yield [9999]

    async def main():
        async with await AsyncLLM.load(tiny(), max_tokens=6, temperature=0) as other:
            text, chat = await asyncio.gather(other.generate("a"), other.chat(QUESTION))
            assert (text.text, chat.text) == (llm.generate("a").text, llm.chat(QUESTION).text)
            assert "".join([chunk.text async for chunk in other.stream("a")]) == text.text
            assert (await other.stream_chat(QUESTION).result()).text == chat.text
            assert (await other.chat_many([QUESTION] * 20))[-1].text == chat.text
            good, bad = await other.generate_many(prompts(), return_errors=True)
            assert (good.text, type(bad)) == (text.text, PromptError)

    asyncio.run(main())
    public = {name for name in dir(LLM) if not name.startswith("_")}
    assert public <= set(dir(AsyncLLM))


def test_cancelling_a_task_ends_its_request(tiny):
    async def main():
        async with AsyncLLM(tiny(context_length=32768), temperature=0) as llm:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(llm.generate("a"), 0.05)
            assert current_metrics(llm).requests_running == 0

    asyncio.run(main())


def test_the_version_matches_pyproject():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert paceline.__version__ == project["project"]["version"]
