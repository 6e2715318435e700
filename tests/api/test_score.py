import asyncio
import math

import pytest

from paceline import LLM, AsyncLLM, BatchError, PacelineError, PromptError, PromptTooLongError

PROMPT = [1, *range(10, 310)]
CONTINUATIONS = [[20 + n, *range(40, 40 + n)] for n in range(9)] + [list(range(100, 250))]


def from_whole_prompt(llm, tokens, count):
    """The reference: the last `count` of the logprobs that a request gets with nothing cached."""
    reply = llm.generate(tokens, prompt_logprobs=True, max_tokens=0)
    return math.fsum(each.logprob for each in reply.prompt_logprobs[-count:])


@pytest.fixture(scope="module")
def llm(smol):
    with LLM(smol("Q8_0"), ctx_size=512) as llm:
        yield llm


@pytest.mark.parametrize("kind", ["llama", "qwen35", "gemma3", "mamba"])
@pytest.mark.parametrize("parallel", [1, 4])
def test_scores_are_exact_and_the_prompt_is_prefilled_once(tiny, kind, parallel):
    with LLM(tiny(kind), ctx_size=2048, parallel=parallel, n_cache_reuse=2) as llm:
        scores = llm.score(PROMPT, CONTINUATIONS)
        prefilled = llm.metrics.prompt_tokens - llm.metrics.cached_tokens
        assert scores == [
            from_whole_prompt(llm, PROMPT + each, len(each)) for each in CONTINUATIONS
        ]
        assert llm.score(PROMPT, CONTINUATIONS[::-1]) == scores[::-1]
    # Each continuation needs the logits of the prompt's last token.
    assert prefilled == len(PROMPT) - 1 + sum(1 + len(each) for each in CONTINUATIONS)


def test_continuations_that_do_not_fit_together_take_turns(tiny):
    continuations = [list(range(n, n + 150)) for n in range(10, 16)]
    with LLM(tiny(), ctx_size=512, parallel=4) as llm:
        expected = [from_whole_prompt(llm, PROMPT + each, 150) for each in continuations]
        assert llm.score(PROMPT, continuations) == expected


def test_a_real_model_prefers_the_right_answer_wherever_the_space_is(llm):
    prompt = "The capital of France is"
    scores = paris, rome, nothing = llm.score(prompt, [" Paris", " Rome", ""])
    assert rome < paris < nothing == 0
    assert paris == from_whole_prompt(llm, prompt + " Paris", 1)
    assert llm.score(prompt + " ", ["Paris", "Rome"]) == scores[:2]
    assert llm.score(prompt + " Par", ["is"], n_predict=3) == [paris]


def test_bad_input_is_refused(llm):
    with pytest.raises(PromptError, match="empty"):
        llm.score("", ["a"])
    with pytest.raises(PromptError, match="needs a token"):
        llm.score("Par", ["is"])
    with pytest.raises(PromptError, match="all as text"):
        llm.score("a", [[1]])
    with pytest.raises(PromptError, match="not one string"):
        llm.score("a", "bc")
    with pytest.raises(PromptTooLongError):
        llm.score("a", [" b", " b" * 600])
    assert llm.score("a", []) == []


def test_a_cancelled_score_is_an_error_and_not_a_smaller_sum(llm):
    def continuations():
        yield " b" * 400
        llm.cancel()

    with pytest.raises(PacelineError, match="cancelled") as raised:
        llm.score("a", continuations())
    assert not isinstance(raised.value, BatchError)


def test_asyncio_gives_the_same_scores(tiny):
    async def score():
        async with AsyncLLM(tiny(), ctx_size=1024) as llm:
            return await llm.score(PROMPT, CONTINUATIONS)

    with LLM(tiny(), ctx_size=1024) as llm:
        assert asyncio.run(score()) == llm.score(PROMPT, CONTINUATIONS)
