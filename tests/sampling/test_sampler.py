import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import OptionError
from paceline.options import RequestOptions
from paceline.sampling.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(size=24).astype(np.float32) * 1.5
HISTORY = np.array([3, 3, 3, 7, 9, 9, 11], np.int32)
UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
DRAWS = 10_000


def sampler(seed=0, bias=None, prompt_length=0, **options):
    return Sampler(RequestOptions.parse(UNFILTERED | options), seed, prompt_length, bias or {})


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def kept_by_definition(logits, top_k, top_p, min_p):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    order = order[np.isfinite(logits[order])]
    probabilities = softmax(logits[order].astype(np.float64))
    is_needed = (probabilities.cumsum() - probabilities < top_p) | (top_p == 1)
    is_needed[0] = True
    return order[is_needed & (probabilities >= min_p * probabilities[0])]


def exact_probabilities(bias=None, **keywords):
    options = RequestOptions.parse(UNFILTERED | keywords)
    logits = LOGITS.astype(np.float64)
    for token, amount in (bias or {}).items():
        logits[token] += amount
    recent = HISTORY.tolist()[-options.repeat_last_n :]
    for token in set(recent):
        logits[token] *= options.repeat_penalty ** (-1 if logits[token] > 0 else 1)
        logits[token] -= options.presence_penalty + options.frequency_penalty * recent.count(token)
    kept = kept_by_definition(logits, options.top_k, options.top_p, options.min_p)
    probabilities = np.zeros(len(logits))
    probabilities[kept] = softmax(logits[kept] / options.temperature)
    return probabilities


def fits(draws, probabilities):
    """Pearson's chi-squared test at a level of 0.001."""
    counts = np.bincount(draws, minlength=len(probabilities))
    possible = probabilities > 0
    expected = len(draws) * probabilities[possible]
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    freedom = possible.sum() - 1
    # Wilson and Hilferty's approximation of the quantile.
    critical = freedom * (1 - 2 / (9 * freedom) + 3.09 * math.sqrt(2 / (9 * freedom))) ** 3
    return not counts[~possible].any() and statistic < critical


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.5},
        {"temperature": 0.6, "top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2, "temperature": 1.5},
        {"top_k": 12, "top_p": 0.9, "min_p": 0.05, "temperature": 0.8},
        {"bias": {0: 2.0, int(LOGITS.argmax()): -math.inf}},
        {"repeat_penalty": 1.8, "repeat_last_n": 4},
        {"presence_penalty": 0.7, "frequency_penalty": -0.9},
    ],
    ids=str,
)
def test_draws_over_seeds_have_the_exact_distribution(options):
    settings = dict(options)
    bias = settings.pop("bias", {})
    parsed = RequestOptions.parse(UNFILTERED | settings)
    draws = [Sampler(parsed, seed, 0, bias).choose(LOGITS, HISTORY) for seed in range(DRAWS)]
    assert fits(draws, exact_probabilities(**options))
    hotter = options | {"temperature": options.get("temperature", 1) * 1.3}
    assert not fits(draws, exact_probabilities(**hotter))


def test_draws_along_one_reply_are_independent():
    one, history = sampler(seed=5, top_k=4), np.zeros(DRAWS, np.int32)
    draws = np.array([one.choose(LOGITS, history[:length]) for length in range(DRAWS)])
    single = exact_probabilities(top_k=4)
    assert fits(draws[0::2] * len(LOGITS) + draws[1::2], np.outer(single, single).ravel())


def test_a_drafter_with_the_same_logits_predicts_the_sampled_token():
    for seed in range(50):
        token, confidence = sampler(seed).predict(LOGITS, HISTORY)
        assert token == sampler(seed).choose(LOGITS, HISTORY)
        assert 0 < confidence <= 1


def test_greedy_takes_the_lowest_id_of_a_tie():
    assert sampler(temperature=0).choose(np.array([0, 2, 2, 1], np.float32), HISTORY) == 1


@given(
    size=st.sampled_from([5, 1024, 3000]),
    seed=st.integers(0, 99),
    top_k=st.sampled_from([0, 1, 40, 600, 5000]),
    top_p=st.sampled_from([0, 0.31, 0.95, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
    banned_share=st.sampled_from([0, 0.99]),
)
def test_filters_keep_what_a_full_sort_would(size, seed, top_k, top_p, min_p, banned_share):
    random = np.random.default_rng(seed)
    logits = (random.normal(size=size) * 3).round(1).astype(np.float32)  # with many ties
    logits[:-1][random.random(size - 1) < banned_share] = -np.inf
    filtering = sampler(top_k=top_k, top_p=top_p, min_p=min_p)
    filtering.choose(logits, HISTORY)
    kept = np.isfinite(filtering.last_logits(size)).nonzero()[0]
    assert sorted(kept) == sorted(kept_by_definition(logits, top_k, top_p, min_p))


@pytest.mark.parametrize(
    ("option", "strength"),
    [("repeat_last_n", {"presence_penalty": 9}), ("dry_penalty_last_n", {"dry_multiplier": 9})],
)
def test_minus_one_looks_back_over_the_whole_context(option, strength):
    best, logits = int(LOGITS.argmax()), np.pad(LOGITS, (0, 300), constant_values=-1)
    history = np.array([100, 101, best, *range(200, 300), 100, 101], np.int32)
    assert sampler(temperature=0, **strength).choose(logits, history) == best
    assert sampler(temperature=0, **strength, **{option: -1}).choose(logits, history) != best


def test_dry_s_breakers_may_be_a_string_of_json():
    assert RequestOptions.parse(
        {"dry_sequence_breakers": '["\\n", ":"]'}
    ).dry_sequence_breakers == (
        "\n",
        ":",
    )
    with pytest.raises(OptionError, match="list of strings, or the JSON of one"):
        RequestOptions.parse({"dry_sequence_breakers": "[oops"})
