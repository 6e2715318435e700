"""The tokens that are still in the running for one position."""

from typing import NamedTuple

import numpy as np

from paceline.sampling.filters import Indices, Scores


class Candidates(NamedTuple):
    scores: Scores
    """Logarithms of their weights. Never changed in place: they may be the model's own logits."""
    tokens: Indices | None = None
    """None while they are the whole vocabulary, in order."""

    def keep(self, indices: Indices) -> "Candidates":
        tokens = indices if self.tokens is None else self.tokens[indices]
        return Candidates(self.scores[indices], tokens)

    def token(self, index: int) -> int:
        return index if self.tokens is None else int(self.tokens[index])

    def find(self, tokens: Indices) -> tuple[Indices, Indices]:
        """Of these distinct tokens, those that are candidates: where here, and where there."""
        if self.tokens is None:
            return tokens, np.arange(len(tokens))
        _, here, there = np.intersect1d(self.tokens, tokens, True, return_indices=True)
        return here, there

    def rescored(self, indices: Indices, scores: Scores) -> "Candidates":
        changed = self.scores.copy()
        # An absurd penalty may neither overflow nor lift a ban.
        changed[indices] = np.where(changed[indices] > -np.inf, scores.clip(-1e30, 1e30), -np.inf)
        return Candidates(changed, self.tokens)
