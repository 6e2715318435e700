"""KV shifting: reusing cached tokens at other positions, after an edit or a context shift.

A shifted token's keys and values were computed from the old text before it, and so was the
recurrent state that comes with it. The result is therefore not that of a new prefill.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from paceline.errors import CacheError
from paceline.kv_cache.conversation import Conversation, KVShift, Slot, common_prefix
from paceline.kv_cache.rollback import Rollback
from paceline.native.arrays import Tokens
from paceline.native.context import Context
from paceline.native.host import available_memory
from paceline.native.token_ids import position_after

logger = logging.getLogger(__name__)

# Both are judgement, to bound the time of a search through repetitive text.
_MAX_NGRAM = 16  # runs are looked up by their first tokens, at most this many
_MAX_OCCURRENCES = 8  # of one such n-gram in the old text, that are compared with the new


def find_shifts(old: Tokens, new: Tokens, start: int, min_length: int) -> list[KVShift]:
    """Find the token ranges that `new` can reuse from `old` by KV shifting.

    Each lies after position `start`, and has at least `min_length` tokens. The ranges have the same
    order in `old` as in `new`.
    """
    size = min(min_length, _MAX_NGRAM)
    occurrences: defaultdict[bytes, list[int]] = defaultdict(list)
    for source in range(start, len(old) - min_length + 1):
        occurrences[old[source : source + size].tobytes()].append(source)
    runs, target = [], start
    while target <= len(new) - min_length:
        starts = occurrences.get(new[target : target + size].tobytes(), [])[:_MAX_OCCURRENCES]
        found = (KVShift(each, target, common_prefix(old[each:], new[target:])) for each in starts)
        longest = max(found, key=lambda run: run.length, default=None)
        if longest and longest.length >= min_length:
            runs.append(longest)
            target += longest.length
        else:
            target += 1
    return _keep_ordered(runs, min_length)


def _keep_ordered(runs: Sequence[KVShift], min_length: int) -> list[KVShift]:
    """Clip or drop KV shifts until their tokens have the same order in the old and new prompts.

    Longer ones take priority, so that a stray match of boilerplate cannot displace the real ones.
    """
    chosen: list[KVShift] = []
    for run in sorted(runs, key=lambda each: -each.length):
        before = [each.source_end for each in chosen if each.target < run.target]
        after = [each.source for each in chosen if each.target > run.target]
        clipped = _clip(run, max(before, default=0), min(after, default=run.source_end))
        if clipped.length >= min_length:
            chosen.append(clipped)
    return sorted(chosen)


def _clip(run: KVShift, start: int, end: int) -> KVShift:
    """Clip a KV shift to the tokens at old positions `start` to `end`.

    If it has none there, the result's `length` is zero or negative.
    """
    skipped = max(0, start - run.source)
    length = min(run.length, end - run.source) - skipped
    return KVShift(run.source + skipped, run.target + skipped, length)


def _trim_to_text(run: KVShift, old: Tokens) -> KVShift:
    """Clip a KV shift to its first and last text tokens, so that it splits no image or audio."""
    text = run.source + np.flatnonzero(old[run.source :][: max(0, run.length)] >= 0)
    return _clip(run, int(text[0]), int(text[-1]) + 1) if len(text) else run._replace(length=0)


class KVShifter:
    """Moves ranges of a slot's cached tokens to new positions, as the gaps are prefilled.

    A forward pass can only append to a sequence. So the ranges are copied out of the slot, and each
    is appended when the tokens before it have been computed. A range brings along the recurrent
    state and the sliding window at its end, so it must end where the slot can be rolled back to.
    """

    def __init__(self, context: Context, rollback: Rollback) -> None:
        self._memory = context.memory
        self._rollback = rollback

    @cached_property
    def is_possible(self) -> bool:
        """Whether this model supports KV shifting. If not, the first call logs the reason."""
        if obstacle := self._memory.shift_obstacle:
            logger.warning("KV shifting is off, because %s. Tokens are prefilled again.", obstacle)
        return not obstacle

    def plan(
        self, conversation: Conversation, prompt: Tokens, start: int, min_length: int
    ) -> list[KVShift]:
        """Find the ranges after `start`, of at least `min_length` tokens, to reuse for `prompt`."""
        runs = find_shifts(conversation.tokens, prompt, start, min_length)
        runs = [self._clip_to_reach(run, conversation) for run in runs]
        return [run for run in runs if run.length >= min_length]

    def begin(self, slot: Slot, tokens: Tokens, kept: int, shifts: Sequence[KVShift]) -> None:
        """Copy the ranges of `shifts` out of a slot, and truncate it to at most `kept` tokens.

        `tokens` are those that the slot is to hold. A range that cannot be copied is prefilled.
        """
        self.abandon(slot)
        if shifts and self.is_possible and self._has_memory_for_copies(slot):
            # Each copy takes the end of the slot, so the last range comes first.
            for run in reversed(shifts):
                for piece in reversed(_split_at_checkpoints(run, slot)):
                    self._copy_out(slot, tokens, piece)
        self._rollback.rewind(slot, kept)

    def due_shift(self, slot: Slot) -> KVShift | None:
        """Return the pending KV shift that a slot's prefill has now reached, if there is one."""
        return next((run for run in slot.pending_shifts if run.target == len(slot.tokens)), None)

    def append(self, slot: Slot, tokens: Tokens, shift: KVShift) -> int:
        """Append the range of the due KV shift to a slot, and return its number of tokens.

        If that fails, the result is 0, and the range is prefilled.
        """
        try:
            self._memory.append_range(slot.sequence, slot.pending_shifts.pop(shift))
        except CacheError as error:
            logger.warning("%s They are prefilled again.", error)
            self._rollback.recover(slot, len(slot.tokens))
            return 0
        slot.moved_from = slot.exact_length
        slot.tokens = tokens[: shift.target_end]
        slot.chunk_ends = [length for length in slot.chunk_ends if length >= shift.target_end]
        return shift.length

    def abandon(self, slot: Slot) -> None:
        """Drop the ranges that are still waiting to be appended to a slot."""
        slot.pending_shifts = {}

    def _clip_to_reach(self, run: KVShift, conversation: Conversation) -> KVShift:
        end = self._rollback.reach(conversation, run.source_end)
        return _trim_to_text(_clip(run, 0, end), conversation.tokens)

    def _copy_out(self, slot: Slot, tokens: Tokens, run: KVShift) -> None:
        """Roll a slot back to the end of a range, and add a copy of it to the pending shifts."""
        if (run := self._clip_to_reach(run, slot)).length <= 0:
            return
        self._rollback.rewind(slot, run.source_end)
        if len(slot.tokens) == run.source_end:
            start = position_after(slot.tokens, run.source)
            distance = position_after(tokens, run.target) - start
            try:
                slot.pending_shifts[run] = self._memory.copy_range(slot.sequence, start, distance)
            except CacheError as error:
                logger.debug("%s They are prefilled again.", error)

    def _has_memory_for_copies(self, slot: Slot) -> bool:
        needed = self._memory.state_bytes(slot.sequence) + slot.bytes
        if not (fits := needed <= available_memory()):
            logger.warning("There is no memory for KV shifting, so the tokens are prefilled again.")
        return fits


def _split_at_checkpoints(run: KVShift, slot: Slot) -> list[KVShift]:
    """Split a KV shift at the slot's checkpoints, so that they move with it for the next edit.

    A piece must start with text, like the whole.
    """
    inside = [n for n in sorted(slot.checkpoints) if run.source < n < run.source_end]
    cuts = [n for n in inside if n < len(slot.tokens) and slot.tokens[n] >= 0]
    return [_clip(run, *ends) for ends in itertools.pairwise([run.source, *cuts, run.source_end])]
