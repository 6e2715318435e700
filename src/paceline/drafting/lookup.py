"""Guessing that the text repeats something that it already holds."""

from collections import Counter
from collections.abc import Sequence

from paceline.drafting.protocol import Draft, Drafter, Guess
from paceline.native.arrays import Tokens

_LONGEST_MATCH = 16
_VOTERS = 16


class Lookup(Drafter):
    """Finds the longest earlier occurrences of the last tokens, and guesses what followed them."""

    name = "lookup"

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [_continuation(draft.tokens) for draft in drafts]


def _continuation(tokens: Tokens) -> Guess | None:
    ends = (tokens[:-1] == tokens[-1]).nonzero()[0]
    if not len(ends):
        return None
    length = 1
    while length < min(_LONGEST_MATCH, len(tokens)):
        longer = ends[(tokens[ends - length] == tokens[-1 - length]) & (ends >= length)]
        if not len(longer):
            break
        ends, length = longer, length + 1
    latest_first = tokens[ends[: -_VOTERS - 1 : -1] + 1].tolist()
    token, votes = Counter(latest_first).most_common(1)[0]
    evidence = length * votes**0.5
    return Guess(token, evidence / (evidence + 3) * votes / len(latest_first))
