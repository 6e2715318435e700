"""Choosing a request's next token."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from paceline.errors import GenerationError
from paceline.native.arrays import Logits, Tokens
from paceline.options import RequestOptions
from paceline.sampling import filters, noise

_RIVALS = 10  # tokens that a greedy choice is weighed against
_GREEDY_BELOW = 1e-30


class Sampler:
    """Picks by Gumbel-max. It has no state: the choice follows from the logits, the tokens so far
    and the seed, so there is nothing to roll back when a draft is rejected."""

    def __init__(
        self, options: RequestOptions, seed: int, prompt_length: int, bias: Mapping[int, float]
    ) -> None:
        self.seed = seed
        self.is_greedy = options.temperature < _GREEDY_BELOW
        self._options = options
        self._prompt_length = prompt_length
        self._biased = np.fromiter(bias.keys(), np.intp)
        self._biases = np.fromiter(bias.values(), np.float32)
        self._penalises = options.repeat_last_n != 0 and (
            (options.repeat_penalty, options.presence_penalty, options.frequency_penalty)
            != (1, 0, 0)
        )

    def choose(self, logits: Logits, history: Tokens) -> int:
        """The token that follows `history`, which is the prompt and the reply so far."""
        logits = self._adjust(logits, history)
        best = _best(logits)
        if self.is_greedy:
            return best
        tokens, scores = self._perturb(logits, best, len(history))
        return int(tokens[scores.argmax()])

    def predict(self, logits: Logits, history: Tokens) -> tuple[int, float]:
        """What `choose` would pick from a drafter's logits, and how clearly it wins (0 to 1)."""
        logits = self._adjust(logits, history)
        best = _best(logits)
        if self.is_greedy:
            tokens = filters.top(logits, _RIVALS)
            scores = logits[tokens].astype(np.float64)
        else:
            tokens, scores = self._perturb(logits, best, len(history))
        winner = scores.argmax()
        return int(tokens[winner]), float(1 / np.exp(scores - scores[winner]).sum())

    def _adjust(self, logits: Logits, history: Tokens) -> Logits:
        if not self._penalises and not len(self._biased):
            return logits
        logits = logits.copy()
        logits[self._biased] += self._biases
        if self._penalises:
            options = self._options
            recent = history if options.repeat_last_n < 0 else history[-options.repeat_last_n :]
            tokens, counts = np.unique(recent, return_counts=True)
            seen = logits[tokens].astype(np.float64)
            seen = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
            logits[tokens] = seen - counts * options.frequency_penalty - options.presence_penalty
        return logits

    def _perturb(
        self, logits: Logits, best: int, length: int
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        options, highest = self._options, float(logits[best])
        tokens = filters.survivors(logits, highest, options.top_k, options.top_p, options.min_p)
        scores = (logits[tokens].astype(np.float64) - highest) / options.temperature
        position = length - self._prompt_length
        return tokens, scores + noise.gumbel(self.seed, 0, noise.TOKEN_CHOICE, position, tokens)


def _best(logits: Logits) -> int:
    best = int(logits.argmax())  # a NaN wins, so this finds one
    if not math.isfinite(logits[best]):
        raise GenerationError(
            "No token can be chosen: logit_bias bans them all, or the logits are not finite."
        )
    return best
