"""The options of embedding and reranking."""

from typing import Literal, Self

from pydantic import model_validator

from paceline.options.base import Options, option

Pooling = Literal["none", "mean", "cls", "last", "rank"]

HIGHEST_NORM = 1024


class EmbeddingOptions(Options):
    embedding: bool = option(
        False,
        "Serve embeddings. A model that was made for them then only embeds.",
        "--embeddings",
        variable="EMBEDDINGS",
    )
    rerank: bool = option(
        False, "As embedding, with pooling rank.", "--reranking", variable="RERANKING"
    )
    pooling: Pooling | None = option(
        None, "How the rows of an input's tokens become one; the model's if unset."
    )
    embd_normalize: int = option(
        2,
        "Scale embeddings by this norm; -1 is none, and 0 is to the range of 16-bit integers.",
        variable=False,
        ge=-1,
        le=HIGHEST_NORM,
    )

    @model_validator(mode="after")
    def _pooling_agrees(self) -> Self:
        if self.rerank and self.pooling not in (None, "rank"):
            raise ValueError(f"rerank cannot be combined with pooling {self.pooling}")
        return self

    @property
    def serves_embeddings(self) -> bool:
        return self.embedding or self.rerank
