import asyncio
import itertools
import weakref

import pytest

from paceline import LLM, AsyncLLM, BatchError, PromptError
from support.serving import eventually

OPTIONS = {"ctx_size": 2048, "parallel": 2, "temperature": 0, "max_tokens": 4, "ignore_eos": True}
PROMPTS = ["a", "the", [-1], "cat"]  # One fails.


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), **OPTIONS) as llm:
        yield llm


def test_a_result_does_not_wait_for_an_earlier_prompt(tiny):
    with LLM(tiny(context_length=32768), **OPTIONS | {"ctx_size": 32768, "max_tokens": -1}) as llm:
        index, error = next(llm.generate_as_completed(["the", [-1]], return_errors=True))
    assert (index, type(error)) == (1, PromptError)


def test_each_reply_has_the_index_of_its_prompt(llm):
    results = dict(llm.generate_as_completed(PROMPTS, return_errors=True))
    assert isinstance(results.pop(2), PromptError)
    assert {i: reply.token_ids for i, reply in results.items()} == {
        i: llm.generate(PROMPTS[i]).token_ids for i in (0, 1, 3)
    }


def test_a_failure_is_raised_after_all_other_replies(llm):
    indexes = []
    with pytest.raises(BatchError, match="1 of 4 prompts failed, first at index 2") as raised:
        indexes.extend(index for index, _ in llm.generate_as_completed(PROMPTS))
    assert sorted(indexes) == [0, 1, 3]
    assert [result is None for result in raised.value.results] == [True, True, False, True]


def test_an_endless_job_keeps_no_replies_and_ends_when_it_is_left(llm):
    taken = itertools.count()
    replies = llm.chat_as_completed("the" for _ in taken)
    seen = [weakref.ref(reply) for _, reply in itertools.islice(replies, 50)]
    assert sum(each() is not None for each in seen) <= 4
    assert next(taken) <= 55
    replies.close()
    eventually(lambda: llm.metrics.requests_running + llm.metrics.requests_waiting == 0)


def test_asyncio_yields_the_same_replies(llm, tiny):
    async def conversations():
        for text in ("the", None, "cat"):
            yield text

    async def collect():
        async with AsyncLLM(tiny(), **OPTIONS) as model:
            found = model.chat_as_completed(conversations(), return_errors=True)
            return {index: result async for index, result in found}

    results = asyncio.run(collect())
    assert isinstance(results[1], PromptError)
    assert results[0].token_ids == llm.chat("the").token_ids
    assert results[2].token_ids == llm.chat("cat").token_ids


def test_an_asynchronous_source_may_wait_for_the_replies(tiny):
    async def take_turns():
        queue, indexes = asyncio.Queue(), []

        async def prompts():
            yield "the"
            while prompt := await queue.get():
                yield prompt

        async with AsyncLLM(tiny(), **OPTIONS) as model, asyncio.timeout(30):
            async for index, _ in model.generate_as_completed(prompts()):
                indexes.append(index)
                queue.put_nowait("cat" if index < 2 else None)
        return indexes

    assert asyncio.run(take_turns()) == [0, 1, 2]
