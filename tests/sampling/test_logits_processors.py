"""The logits processors compared with libllama's, and the stateful samplers with their targets."""

import ctypes
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import LLM
from paceline.native.library import llama
from paceline.options import RequestOptions
from paceline.sampling.sampler import Sampler
from support.tiny_models import FAVOURITES, FIRST_BYTE, VOCABULARY_SIZE

UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
NEWLINE = FIRST_BYTE + 10


@pytest.fixture(scope="module")
def vocabulary(tiny):
    with LLM(tiny()) as llm, llm._runtime.vocabulary() as vocabulary:
        yield vocabulary


def logits_of(seed):
    return (np.random.default_rng(seed).normal(size=VOCABULARY_SIZE) * 2).astype(np.float32)


def ours(logits, history=(1,), piece=lambda token: b"", **options):
    sampler = Sampler(RequestOptions.parse(UNFILTERED | options), 0, 0, {}, piece=piece)
    sampler.choose(logits, np.array(history, np.int32))
    return np.exp(sampler.last_logits(len(logits)))


def theirs(logits, samplers, history=()):
    data = (llama.llama_token_data * len(logits))(*((i, x, 0) for i, x in enumerate(logits)))
    pool = llama.llama_token_data_array(data, len(logits), -1, False)
    for sampler in samplers:
        for token in history:
            llama.llama_sampler_accept(sampler, token)
        llama.llama_sampler_apply(sampler, ctypes.byref(pool))
        llama.llama_sampler_free(sampler)
    scores = np.full(len(logits), -np.inf)
    for index in range(pool.size):
        scores[pool.data[index].id] = pool.data[index].logit
    return np.exp(scores - scores.max()) / np.exp(scores - scores.max()).sum()


@pytest.mark.parametrize(
    ("options", "chain"),
    [
        ({"typical_p": 0.6}, [("typical", 0.6, 0)]),
        ({"typical_p": 0.01, "min_keep": 7}, [("typical", 0.01, 7)]),
        ({"top_n_sigma": 1.2}, [("top_n_sigma", 1.2)]),
        ({"xtc_probability": 1, "xtc_threshold": 0.02}, [("xtc", 1, 0.02, 0, 1)]),
        ({"top_p": 0.01, "min_p": 0.9, "min_keep": 5}, [("top_p", 0.01, 5), ("min_p", 0.9, 5)]),
        (
            {"top_k": 20, "dynatemp_range": 0.7, "dynatemp_exponent": 2},
            [("top_k", 20), ("temp_ext", 1, 0.7, 2)],
        ),
        ({"samplers": "tp", "temperature": 3, "top_p": 0.5}, [("temp", 3), ("top_p", 0.5, 0)]),
        ({"samplers": ["top_k"], "top_k": 3, "temperature": 0}, [("top_k", 3)]),
    ],
    ids=str,
)
def test_filters_leave_the_same_distribution(options, chain):
    for logits in map(logits_of, range(10)):
        samplers = [getattr(llama, f"llama_sampler_init_{name}")(*rest) for name, *rest in chain]
        expected = theirs(logits, samplers)
        assert ours(logits, **options) == pytest.approx(expected, abs=1e-5)
        assert ours(logits) != pytest.approx(expected, abs=1e-4)


@given(
    parts=st.lists(st.sampled_from([*FAVOURITES[:3]] * 3 + [NEWLINE]), min_size=3, max_size=12),
    allowed=st.integers(1, 3),
    last_n=st.sampled_from([8, 64]),
)
def test_dry_penalises_the_same_tokens(vocabulary, parts, allowed, last_n):
    history, logits = (parts * 3)[:-1], logits_of(0)
    breakers = (ctypes.c_char_p * 1)(b"\n")
    dry = llama.llama_sampler_init_dry(vocabulary._handle, 0.5, 1.2, allowed, last_n, breakers, 1)
    options = {"dry_allowed_length": allowed, "dry_penalty_last_n": last_n, "dry_base": 1.2}
    result = ours(logits, history, vocabulary.piece, dry_multiplier=0.5, **options)
    assert result == pytest.approx(theirs(logits, [dry], history), rel=1e-3, abs=1e-30)


def along_a_reply(**options):
    """Yield each sampled token's probability before and after the logits processors."""
    sampler = Sampler(RequestOptions.parse(UNFILTERED | options), 0, 0, {})
    for length in range(600):
        logits = logits_of(length) * 1.5
        token = sampler.choose(logits, np.zeros(length, np.int32))
        yield ours(logits)[token], math.exp(sampler.last_logits(len(logits))[token])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("target", [1, 2.5])
def test_mirostat_holds_the_surprise(version, target):
    _, after = np.array(list(along_a_reply(mirostat=version, mirostat_tau=target))).T
    assert -np.log2(after[200:]).mean() == pytest.approx(target, abs=0.15)


def test_adaptive_p_follows_its_target():
    def mean(target):
        options = {"samplers": "ma", "min_p": 0.02, "adaptive_target": target}
        return np.array(list(along_a_reply(**options)))[:, 0].mean()

    assert mean(0.05) < 0.07 < 0.2 < mean(0.3) < 0.33


def test_xtc_acts_as_often_as_it_is_told():
    logits = np.log(np.array([0.6, 0.4], np.float32))
    options = RequestOptions.parse({"temperature": 0, "xtc_probability": 0.25})
    choices = [Sampler(options, seed, 0, {}).choose(logits, np.zeros(1)) for seed in range(2000)]
    assert np.mean(choices) == pytest.approx(0.25, abs=0.03)
