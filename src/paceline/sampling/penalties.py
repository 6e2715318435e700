"""Making repetition less likely."""

from collections.abc import Callable

import numpy as np

from paceline.native.arrays import Tokens
from paceline.options.sampling import SamplingOptions
from paceline.sampling.candidates import Candidates

_LONGEST_REPETITION = 160  # at the default base, its penalty is already beyond any logit
_HUGE = 1e30


def _recent(history: Tokens, count: int) -> Tokens:
    return history if count < 0 else history[max(0, len(history) - count) :]


def penalize_recent(pool: Candidates, history: Tokens, options: SamplingOptions) -> Candidates:
    tokens, counts = np.unique(_recent(history, options.repeat_last_n), return_counts=True)
    here, there = pool.find(tokens.astype(np.intp))
    seen = pool.scores[here].astype(np.float64)
    with np.errstate(over="ignore"):
        seen = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
        penalties = (counts[there] * options.frequency_penalty).clip(-_HUGE, _HUGE)
        return pool.rescored(here, seen - penalties - options.presence_penalty)


def penalize_repetitions(
    pool: Candidates, history: Tokens, options: SamplingOptions, piece: Callable[[int], bytes]
) -> Candidates:
    """DRY: a token pays for the length of the earlier passage that it would go on repeating."""
    recent = _recent(history, options.dry_penalty_last_n)
    breakers = [text.encode() for text in options.dry_sequence_breakers]
    lengths = {}
    followers = np.arange(1, len(recent))  # of each earlier passage that ends as the text does
    ending = b""
    for length in range(min(_LONGEST_REPETITION, len(recent))):
        if length >= options.dry_allowed_length:
            lengths.update(dict.fromkeys(recent[followers].tolist(), length))
        token = int(recent[-1 - length])
        followers = followers[(followers > length) & (recent[followers - length - 1] == token)]
        ending = piece(token) + ending
        if not len(followers) or any(breaker in ending for breaker in breakers):
            break
    excess = {
        token: length - options.dry_allowed_length
        for token, length in lengths.items()
        if not any(breaker in piece(token) for breaker in breakers)
    }
    here, there = pool.find(np.fromiter(excess, np.intp))
    with np.errstate(over="ignore"):
        growth = options.dry_base ** np.fromiter(excess.values(), np.float64)[there]
        penalties = (options.dry_multiplier * growth).clip(-_HUGE, _HUGE)
    return pool.rescored(here, pool.scores[here] - penalties)
