"""Offloading, speculation and caches on a GPU, checked against the CPU's probabilities.

`./dev check-gpu` runs these on a real GPU. Otherwise an RPC worker on loopback stands in for one.
A GPU rounds differently, so a token need only be about as likely as the CPU's choice.
"""

import os
from contextlib import ExitStack

import pytest

from paceline import LLM, RpcWorker, list_devices
from paceline.native.context import Context
from support.kv_cache import text

KINDS = ["llama", "gemma3", "qwen35", "qwen35moe"]
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "logprobs": True}
TOLERANCE = 0.1  # in logprob. A GPU multiplies in half precision.


@pytest.fixture(scope="module")
def device():
    """The options that put a model on the GPU."""
    if os.environ.get("PACELINE_TEST_GPU"):
        assert any(each.is_gpu for each in list_devices()), "this build sees no GPU"
        yield {}
    else:
        with RpcWorker(port=0, threads=1) as worker:
            yield {"rpc": [worker.address]}


@pytest.fixture
def load(device, monkeypatch):
    """Load a model, and check that the GPU holds some of its weights."""
    contexts, create = [], Context.__init__

    def record(context, *arguments, **options):
        create(context, *arguments, **options)
        contexts.append(context)

    def load(path, **options):
        llm = resources.enter_context(LLM(path, threads=1, ctx_size=1024, **device, **options))
        target = contexts[-1]
        gpus = [each for each in list_devices(**device) if each.is_gpu]
        assert any(target.memory_use(gpu).model for gpu in gpus)
        return llm

    monkeypatch.setattr(Context, "__init__", record)
    with ExitStack() as resources:
        yield load


def assert_agrees_with_cpu(path, prompt, reply):
    assert not reply.stats.exact
    assert len(reply.token_ids) == GREEDY["max_tokens"]
    one_token = GREEDY | {"max_tokens": 1, "top_logprobs": 20}
    with LLM(path, device="cpu", spec_type="none", threads=1, ctx_size=1024) as cpu:
        for index, chosen in enumerate(reply.logprobs):
            [best] = cpu.generate([*prompt, *reply.token_ids[:index]], **one_token).logprobs
            expected = {each.id: each.logprob for each in best.top_logprobs}[chosen.id]
            assert chosen.logprob == pytest.approx(expected, abs=TOLERANCE)
            assert expected > best.logprob - TOLERANCE


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("llama", {"gpu_layers": 2}),
        ("qwen35", {"gpu_layers": 2}),
        ("qwen35moe", {"cpu_moe": True}),
        ("llama", {"kv_offload": False}),
    ],
)
def test_an_offloaded_model_answers_as_the_cpu_does(tiny, load, kind, options):
    path = tiny(kind, layers=4)
    reply = load(path, spec_type="none", **options).generate(text(70), **GREEDY)
    assert_agrees_with_cpu(path, text(70), reply)


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_accepted_and_rolled_back(tiny, load, kind):
    path, draft = tiny(kind, layers=4), tiny(kind, layers=4, noise=0.03)
    llm = load(path, spec_draft_model=draft, spec_adaptive=False)
    prompts = [text(70), text(40, seed=1)]
    streams = [llm.stream(prompt, **GREEDY) for prompt in prompts]
    for prompt, stream in zip(prompts, streams, strict=True):
        list(stream)
        stats = stream.reply.stats
        assert 0 < stats.draft_accepted_tokens < stats.draft_tokens
        assert_agrees_with_cpu(path, prompt, stream.reply)


@pytest.mark.usefixtures("simulated_clock")
def test_the_default_controller_drafts(tiny, load):
    path = tiny(layers=4)
    reply = load(path, spec_draft_model=path).generate(text(70), **GREEDY)
    assert reply.stats.draft_accepted_tokens
    assert_agrees_with_cpu(path, text(70), reply)


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_comes_back_from_its_slot_from_ram_and_from_disk(tiny, load, kind, tmp_path):
    path = tiny(kind, layers=4)
    options = {"parallel": 1, "spec_type": "none", "prompt_cache_dir": tmp_path}
    llm = load(path, **options)
    history = text(99)
    llm.generate(history, **GREEDY | {"max_tokens": 1})

    for source in ("slot", "ram", "disk"):
        if source == "ram":
            llm.generate(text(99, seed=1), max_tokens=1)
        if source == "disk":
            llm.close()
            llm = load(path, **options)
        prompt = [*history, *text(9, seed=2)[1:]]
        reply = llm.generate(prompt, **GREEDY)
        assert reply.stats.cached_tokens >= len(history) - 1, source
        assert_agrees_with_cpu(path, prompt, reply)
        history = [*prompt, *reply.token_ids]
