"""Multi-token prediction layers, which were trained along with their model."""

from collections.abc import Sequence

import numpy as np

from paceline.drafting.heads.base import Track
from paceline.drafting.heads.stepwise import StepwiseHead
from paceline.native.arrays import Logits, Rows, Tokens
from paceline.native.batch import Span
from paceline.native.hidden import Tap


class Mtp(StepwiseHead):
    """One layer, which runs again for each guess."""

    name = "draft-mtp"
    hidden_layers: Sequence[Tap] = ("mtp",)


class ChainedMtp(Mtp):
    """A layer for each position of a draft. They have the same cells, so each must read every
    token, after the one before has given its cells up."""

    def _can_guess(self, track: Track, depth: int) -> bool:
        fitting = self._context.pass_tokens // self._context.sequences
        return track.is_current and depth < min(self._context.model.mtp_layers, fitting)

    def _advance(self, fed: dict[Track, Tokens], position: int) -> list[Logits]:
        spans = [Span(t.sequence, t.read, tokens, len(tokens)) for t, tokens in fed.items()]
        rows = np.concatenate([row for track in fed for row in (track.rows, *track.draft)])
        return self._run_layer(position, spans, rows)

    def _write(self, spans: Sequence[Span], rows: Sequence[Rows]) -> None:
        for layer in range(self._context.model.mtp_layers):
            self._run_layer(layer, spans, np.concatenate([each[:-1] for each in rows]))

    def _run_layer(self, layer: int, spans: Sequence[Span], rows: Rows) -> list[Logits]:
        for span in spans:
            self._memory.remove(span.sequence, span.start)
        self._context.select_layer(layer)
        return self._context.feed(spans, rows)


class Assistant(Mtp):
    """Gemma 4's. It attends to the target's cells, so it has nothing to read or to store, and all
    its guesses stand at one position. Needing few rows, it lets prompts skip the last layers."""

    hidden_layers = ("mtp-outputs",)

    def _can_guess(self, track: Track, depth: int) -> bool:
        return track.is_current and len(track.tokens) == self._memory.length(track.sequence)

    def _position(self, track: Track, guesses: int) -> int:
        return track.read

    def _write(self, spans: Sequence[Span], rows: Sequence[Rows]) -> None:
        pass

    def export_state(self, sequence: int, tokens: Tokens) -> None:
        return None
