"""Narrowing a vocabulary down to the tokens that may be chosen, without sorting all of it."""

import math

import numpy as np
from numpy.typing import NDArray

from paceline.native.arrays import Logits

_GROUPS = 1024


def _at_least(logits: Logits, floor: float) -> NDArray[np.intp]:
    return (logits >= floor if floor > -math.inf else logits > floor).nonzero()[0]


def _ranked(logits: Logits, tokens: NDArray[np.intp]) -> NDArray[np.intp]:
    return tokens[(-logits[tokens]).argsort(kind="stable")]


def top(logits: Logits, count: int) -> NDArray[np.intp]:
    """The likeliest tokens that are not banned, best first, and the lower id first in a tie."""
    count = min(count, len(logits))
    bounds = logits
    if 2 * count <= _GROUPS <= len(logits):
        # The best of each group is some token's logit, so `count` tokens reach the count-th best.
        bounds = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    floor = np.partition(bounds, -count)[-count]
    return _ranked(logits, _at_least(logits, floor))[:count]


def survivors(
    logits: Logits, best: float, top_k: int, top_p: float, min_p: float
) -> NDArray[np.intp]:
    """The tokens left by top-k, top-p and min-p, in llama.cpp's order. `best` is the maximum."""
    floor = best + math.log(min_p) if min_p > 0 else -math.inf
    if top_k > 0:
        tokens = top(logits, top_k)
        pool = logits[tokens]
    elif top_p < 1:
        # All the tokens below this bound together weigh less than what top-p leaves out.
        bound = best + math.log((1 - top_p) / len(logits))
        tokens = _ranked(logits, _at_least(logits, max(floor, bound)))
        pool = logits
    else:
        return _at_least(logits, floor)
    if top_p < 1:
        cumulative = np.exp(logits[tokens] - best).cumsum(dtype=np.float64)
        total = np.exp(pool - best).sum(dtype=np.float64)
        tokens = tokens[: cumulative.searchsorted(top_p * total) + 1]
    return tokens[logits[tokens] >= floor]
