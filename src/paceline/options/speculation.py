"""The names of drafters, as `spec_type` takes them."""

from collections.abc import Iterable

MAX_DRAFT_TOKENS = 64
DRAFT_MODEL_OPTIONS = ("spec_draft_model", "spec_draft_hf")

DRAFTERS = ("grammar", "lookup", "recycle", "draft-simple")
TRAINED_HEADS = (
    "draft-mtp",
    "draft-eagle3",
    "draft-dflash",
    "draft-dflash2",
    "draft-dspark",
    "draft-lilicorr",
)
_NGRAM_KINDS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")


def canonical_drafters(names: Iterable[str]) -> tuple[str, ...]:
    """Map llama.cpp's n-gram kinds onto the one drafter that stands for them all."""
    return tuple(dict.fromkeys("lookup" if name in _NGRAM_KINDS else name for name in names))
