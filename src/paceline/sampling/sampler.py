"""Choosing a request's next token."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from paceline.errors import DeadEndError, GenerationError
from paceline.native.arrays import Logits, Tokens
from paceline.options.sampling import SamplingOptions
from paceline.sampling import filters, noise, stages
from paceline.sampling.candidates import Candidates
from paceline.sampling.constraint import Constraint, Mask
from paceline.sampling.feedback import feedback_for

_RIVALS = 10  # tokens that a greedy choice is weighed against


class Sampler:
    """Picks by Gumbel-max, with noise that follows from the seed and the position. Only `choose`
    changes it, and every token that it chooses is kept, so there is nothing to roll back."""

    def __init__(
        self,
        options: SamplingOptions,
        seed: int,
        prompt_length: int,
        bias: Mapping[int, float],
        *,
        piece: Callable[[int], bytes] = lambda token: b"",
        constraint: Constraint | None = None,
        shares_noise: bool = True,
    ) -> None:
        self.seed = seed
        self.is_greedy = stages.is_greedy(options)
        self.constraint = constraint
        self._shares_noise = shares_noise
        self._choice = options.choice
        self._prompt_length = prompt_length
        self._biased = np.fromiter(bias.keys(), np.intp)
        self._biases = np.fromiter(bias.values(), np.float32)
        self._feedback = feedback_for(options)
        self._stages = stages.stages(
            options,
            piece,
            lambda text: noise.uniform(seed, options.choice, noise.XTC, len(text) - prompt_length),
        )
        self._last = Candidates(np.empty(0))

    def choose(self, logits: Logits, history: Tokens) -> int:
        """The token that follows `history`, which is the prompt and the reply so far."""
        pool = self._narrow(logits, history, self.constraint.mask() if self.constraint else None)
        if self.is_greedy:
            index, self._last = 0, pool.keep(pool.scores.argmax(0, keepdims=True))
        else:
            self._last = self._feedback.shape(pool)
            index = int(self._perturbed(self._last, history).argmax())
            self._feedback.learn(pool, self._last, index)
        token = self._last.token(index)
        if self.constraint:
            self.constraint.advance(token)
        return token

    def last_logits(self, size: int) -> Logits:
        """Those that the latest token was drawn from, after all the samplers."""
        logits = np.full(size, -np.inf, np.float32)
        kept = slice(None) if self._last.tokens is None else self._last.tokens
        logits[kept] = np.maximum(filters.log_softmax(self._last.scores), -1e30)
        logits[logits < -100] = -np.inf  # no float tells their probability from zero
        return logits

    def predict(self, logits: Logits, history: Tokens) -> tuple[int, float]:
        """What `choose` would pick from a drafter's logits, and how clearly it wins (0 to 1)."""
        try:
            mask = self.constraint.mask_after(history) if self.constraint else None
            pool = self._narrow(logits, history, mask)
        except DeadEndError:  # the target may never get here
            return 0, 0.0
        if self.is_greedy or not self._shares_noise:
            pool = pool.keep(filters.top(pool.scores, _RIVALS))
            scores: filters.Scores = pool.scores.astype(np.float64)
        else:
            pool = self._feedback.shape(pool)
            scores = self._perturbed(pool, history)
        if len(scores) == 1:
            return pool.token(0), 1.0
        winner = int(scores.argmax())
        return pool.token(winner), float(1 / np.exp(scores - scores[winner]).sum())

    def _narrow(self, logits: Logits, history: Tokens, mask: Mask | None) -> Candidates:
        adjusted = logits
        if len(self._biased):
            adjusted = logits.copy()
            adjusted[self._biased] += self._biases
        if mask is not None:
            adjusted = np.where(mask, adjusted, np.float32(-np.inf))
        if not math.isfinite(filters.best(adjusted)):  # a NaN wins, so this finds one
            if not math.isfinite(logits.max()):
                raise GenerationError("No token can be chosen: the logits are not finite.")
            raise DeadEndError(
                "No token can be chosen: logit_bias or ignore_eos bans all that are allowed."
            )
        pool = Candidates(adjusted)
        for stage in self._stages:
            pool = stage(pool, history)
        return pool

    def _perturbed(self, pool: Candidates, history: Tokens) -> filters.Scores:
        if len(pool.scores) == 1:
            return pool.scores
        tokens = np.arange(len(pool.scores)) if pool.tokens is None else pool.tokens
        position = len(history) - self._prompt_length
        key = (self.seed, self._choice, noise.TOKEN_CHOICE, position)
        return pool.scores + noise.gumbel(*key, tokens)
