"""The context of a diffusion model, whose every pass reads a whole text afresh."""

import numpy as np
from numpy.typing import NDArray

from paceline.native.arrays import Logits, Tokens
from paceline.native.batch import Span
from paceline.native.context import Context
from paceline.native.library import llama


class DiffusionContext(Context):
    @property
    def mask_token(self) -> int | None:
        token: int = llama.llama_vocab_mask(llama.llama_model_get_vocab(self.model.handle))
        return self.model.vocabulary.defined(token)

    @property
    def shifts_logits(self) -> bool | None:
        """None if the file does not say. libllama never reads this key, nor its override."""
        key = "diffusion.shift_logits"
        value = dict(self.options.override_kv).get(key, self.model.metadata(key))
        return None if value is None else value in (True, "true")

    def score(self, tokens: Tokens, rows: NDArray[np.intp]) -> Logits:
        """Logits [rows, vocabulary] for these rising positions, valid until the next pass."""
        # Only the end of a span gets logits, so the text is cut after each run of rows.
        spans, start = [], 0
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            end = int(run[-1]) + 1
            spans.append(Span(0, start, tokens[start:end], len(run)))
            start = end
        if start < len(tokens):
            spans.append(Span(0, start, tokens[start:], 0))
        self.decode(spans)
        return self._rows()[: len(rows)]
