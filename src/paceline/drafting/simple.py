"""Guessing with a small model of the same vocabulary."""

import logging
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from paceline.caching.conversation import Slot, common_prefix
from paceline.caching.origin import Origin
from paceline.caching.rollback import Rollback
from paceline.drafting.protocol import Draft, Drafter, DraftRequest, Guess
from paceline.errors import CacheError, DrafterError
from paceline.native.arrays import Logits, Tokens
from paceline.native.context import Context, Span
from paceline.native.vocabulary import Vocabulary
from paceline.options.speculation import MAX_DRAFT_TOKENS

logger = logging.getLogger(__name__)

_STATE_HEADER = struct.Struct("<16sII")  # the origin's fingerprint, tokens skipped, tokens held
_MOST_PADDING = 128
_FIRST_COMPARED_TOKEN = 5  # related models often rename their first few control tokens
_HEAD_TOKENS = 32  # attention leans on a text's first tokens, so they always stay in view


def check_vocabularies(target: Vocabulary, draft: Vocabulary) -> None:
    """Raise unless an id means the same to both models."""
    difference = _difference(target, draft)
    if difference:
        raise DrafterError(f"The draft model's vocabulary is not the target's: {difference}.")


def _difference(target: Vocabulary, draft: Vocabulary) -> str | None:
    if target.kind != draft.kind:
        return "it has another kind of tokenizer"
    if abs(target.size - draft.size) > _MOST_PADDING:
        return f"it has {draft.size:,} tokens, not {target.size:,}"
    # An id that neither model adds to a prompt cannot lead the draft astray.
    if target.adds_bos != draft.adds_bos or (target.adds_bos and target.bos != draft.bos):
        return "it begins a text with another token"
    if target.adds_eos != draft.adds_eos or (target.adds_eos and target.eos != draft.eos):
        return "it ends a text with another token"
    for token in range(_FIRST_COMPARED_TOKEN, min(target.size, draft.size)):
        if (theirs := draft.spelling(token)) != (ours := target.spelling(token)):
            return f"token {token} is {theirs!r}, not {ours!r}"
    return None


@dataclass(eq=False, kw_only=True)
class _View(Slot):
    skipped: int = 0
    """Tokens after the head that the model is not shown."""


class _Reading(NamedTuple):
    view: _View
    text: Tokens
    guesses: int = 0
    """At the text's end."""


class DraftModel(Drafter):
    """Keeps up to `window` tokens of each request: its beginning and its end."""

    name = "draft-simple"

    def __init__(
        self, context: Context, rollback: Rollback, window: int, target: Vocabulary
    ) -> None:
        self._context = context
        self._rollback = rollback
        self._window = window
        self._target_size = target.size
        self._views = [_View(sequence=sequence) for sequence in range(context.sequences)]

    def backlog(self, request: DraftRequest) -> int:
        view = self._views[request.sequence]
        self._slide(view, request.tokens)
        shown = self._shown(view, request.tokens)[:-1]
        return len(shown) - self._usable(view, shown)

    def catch_up(self, request: DraftRequest, tokens: int) -> None:
        view = self._views[request.sequence]
        shown = self._shown(view, request.tokens)[:-1]
        self._read([_Reading(view, shown[: self._usable(view, shown) + tokens])], outputs=0)

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        views = [self._views[draft.request.sequence] for draft in drafts]
        readings = [
            _Reading(view, self._shown(view, tokens), len(tokens) - len(request.tokens))
            for view, (request, tokens) in zip(views, drafts, strict=True)
        ]
        rows = self._read(readings, outputs=1)
        return [
            Guess(*draft.request.sampler.predict(self._as_target(logits[0]), draft.tokens))
            for draft, logits in zip(drafts, rows, strict=True)
        ]

    def release(self, request: DraftRequest) -> None:
        """Wrong guesses go now, while recurrent state can still be rid of them."""
        view = self._views[request.sequence]
        if view.mark:
            shown = self._shown(view, request.tokens)[:-1]
            self._rollback.rewind(view, common_prefix(view.tokens, shown))
            view.mark = None

    def export_state(self, sequence: int, tokens: Tokens) -> bytes | None:
        view = self._views[sequence]
        # It may not have read this conversation yet, and still hold the slot's last.
        shown = self._shown(view, tokens)
        if (common := common_prefix(view.tokens, shown)) < len(shown):
            self._rollback.rewind(view, common)
        if not len(view.tokens):
            return None
        header = _STATE_HEADER.pack(self._fingerprint, view.skipped, len(view.tokens))
        state = self._context.memory.save(sequence)
        return b"".join([header, view.tokens.astype("<i4").data, state.data])

    def import_state(self, sequence: int, state: bytes) -> None:
        fingerprint, skipped, count = _STATE_HEADER.unpack_from(state)
        view, start = self._views[sequence], _STATE_HEADER.size
        try:
            if fingerprint != self._fingerprint or count > self._window:
                raise CacheError("It was saved with another draft model, or other options.")
            view.forget_from(0)
            self._context.memory.load(
                sequence, np.frombuffer(state, np.uint8, -1, start + 4 * count)
            )
        except CacheError as error:
            logger.warning("The draft model cannot use its state of a conversation. %s", error)
            return
        view.tokens = np.frombuffer(state, "<i4", count, start).astype(np.int32)
        view.skipped = skipped

    @cached_property
    def _fingerprint(self) -> bytes:
        return Origin.of(self._context).fingerprint.encode()

    def _usable(self, view: _View, text: Tokens) -> int:
        return self._rollback.reach(view, common_prefix(view.tokens, text))

    def _slide(self, view: _View, tokens: Tokens) -> None:
        """Move the window when it no longer fits the text. That means reading it again, so it
        moves by half its size."""
        room = self._window - MAX_DRAFT_TOKENS
        if len(tokens) <= room:
            view.skipped = 0
        elif not room // 2 <= len(tokens) - view.skipped <= room:
            view.skipped = len(tokens) - room // 2

    def _shown(self, view: _View, tokens: Tokens) -> Tokens:
        if view.skipped:
            tokens = np.concatenate([tokens[:_HEAD_TOKENS], tokens[_HEAD_TOKENS + view.skipped :]])
        size = self._context.model.vocabulary.size
        return np.where(tokens < size, tokens, 0) if size < self._target_size else tokens

    def _read(self, readings: Sequence[_Reading], outputs: int) -> list[Logits]:
        """Make each view hold its text, and return the logits that follow, if wanted."""
        spans: list[Span] = []
        room = self._context.pass_tokens // len(readings)
        for view, text, guesses in readings:
            self._rollback.rewind(view, common_prefix(view.tokens, text[: len(text) - outputs]))
            start = len(view.tokens)
            if guesses and start <= len(text) - guesses:
                self._rollback.before_draft(view)
            while len(text) - start > room:
                end = min(start + self._context.pass_tokens, len(text) - 1)
                self._context.decode([Span(view.sequence, start, text[start:end], 0)])
                start = end
            spans.append(Span(view.sequence, start, text[start:], outputs))
            view.tokens = text
        return self._context.decode(spans)

    def _as_target(self, logits: Logits) -> Logits:
        """Either vocabulary may be padded at its end."""
        missing = self._target_size - len(logits)
        if missing > 0:
            return np.pad(logits, (0, missing), constant_values=-np.inf)
        return logits[: self._target_size]
