"""Guessing what the target itself favoured after the same tokens in earlier passes.

After Token Recycling (Luo and others, arXiv 2408.08696). Rejected guesses teach it too, since the
target scored them all the same.
"""

from collections.abc import Sequence

from paceline.drafting.protocol import Draft, Drafter, DraftRequest, Guess, Verdict
from paceline.native.draw import Draw

_CONTEXTS = (2, 1)  # lengths, the more telling first
_MOST_ENTRIES = 200_000
_LONGEST_LEAD = 4


class Recycle(Drafter):
    name = "recycle"

    def __init__(self) -> None:
        # For each context, a running majority vote: its favourite, and by how much that leads.
        self._favourites: dict[tuple[int, ...], tuple[int, int]] = {}
        self._likeliest = Draw(top_k=1)

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [self._recall(draft.tokens[-_CONTEXTS[0] :].tolist()) for draft in drafts]

    def _recall(self, recent: list[int]) -> Guess | None:
        for length in _CONTEXTS:
            if entry := self._favourites.get(tuple(recent[-length:])):
                token, lead = entry
                return Guess(token, length * (lead + 0.5) / (length * (lead + 0.5) + 5))
        return None

    def observe(self, request: DraftRequest, verdict: Verdict) -> None:
        if len(self._favourites) > _MOST_ENTRIES:
            self._favourites.clear()
        rows = verdict.logits
        best = [self._likeliest.choose(rows[i]) for i in range(len(rows))]
        recent = verdict.tokens[-len(best) - _CONTEXTS[0] :].tolist()
        for end, token in enumerate(best, start=len(recent) - len(best) + 1):
            for length in _CONTEXTS:
                context = tuple(recent[:end][-length:])
                favourite, lead = self._favourites.get(context, (token, 0))
                lead = min(lead + 1, _LONGEST_LEAD) if favourite == token else lead - 1
                self._favourites[context] = (favourite, lead) if lead > 0 else (token, 1)
