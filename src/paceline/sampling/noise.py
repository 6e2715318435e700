"""Random numbers that are a function of where they are used, not of what was drawn before.

That is what lets a draft model see the noise that the target will use, and what makes a reply
independent of how many positions each pass happened to score.
"""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_STRIDE = 0x9E3779B97F4A7C15
# SplitMix64's finaliser (Steele, Lea and Flood, 2014).
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
_FEW_TOKENS = 16  # a pass leaves numpy's code cold, and then plain integers are quicker

TOKEN_CHOICE, XTC = range(2)


def _mix(bits: int) -> int:
    for shift, factor in _ROUNDS:
        bits = (bits ^ bits >> shift) * factor & _MASK
    return bits ^ bits >> _LAST_SHIFT


def key_of(*parts: int) -> int:
    key = 0
    for part in parts:
        key = _mix((key + (part + 1) * _STRIDE) & _MASK)
    return key


def uniform(seed: int, choice: int, purpose: int, position: int) -> float:
    return key_of(seed, choice, purpose, position) / 2**64


def gumbel(
    seed: int, choice: int, purpose: int, position: int, tokens: NDArray[np.intp]
) -> NDArray[np.float64]:
    """One standard Gumbel variate for each token."""
    key = key_of(seed, choice, purpose, position)
    if len(tokens) <= _FEW_TOKENS:
        bits = np.array([_mix((key + t * _STRIDE) & _MASK) >> 12 for t in tokens.tolist()])
    else:
        bits = tokens.astype(np.uint64) * np.uint64(_STRIDE) + np.uint64(key)
        for shift, factor in _ROUNDS:
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        bits = (bits ^ bits >> np.uint64(_LAST_SHIFT)) >> np.uint64(12)
    uniform = (bits + 0.5) * 2.0**-52  # strictly between 0 and 1
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise
