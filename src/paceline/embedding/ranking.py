"""The result of reranking."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranked:
    index: int
    """The document's place among those that were given."""
    score: float
    """The classifier's first output, as it is. Higher is more relevant."""
    document: str


def rank(documents: Sequence[str], scores: Sequence[float], top_n: int | None) -> list[Ranked]:
    """The best first, and equals in the order given."""
    order = sorted(range(len(documents)), key=lambda index: -scores[index])
    return [Ranked(index, scores[index], documents[index]) for index in order[:top_n]]
