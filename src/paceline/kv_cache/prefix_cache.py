"""Gives each request a slot that already holds the longest cached prefix of its prompt."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paceline.errors import CacheError
from paceline.kv_cache.checkpoints import plan_checkpoints, shifting_interval
from paceline.kv_cache.conversation import (
    CacheQuery,
    Conversation,
    KVShift,
    SavedConversation,
    Slot,
    common_prefix,
)
from paceline.kv_cache.disk import DiskLookup
from paceline.kv_cache.file import CacheFileEntry
from paceline.kv_cache.shifting import KVShifter
from paceline.kv_cache.slots import SlotPool
from paceline.kv_cache.store import ConversationStore
from paceline.native.arrays import Tokens
from paceline.native.context import Context
from paceline.native.token_ids import last_text_boundary

logger = logging.getLogger(__name__)

# These four values are judgement.
_MIN_HIT_TOKENS = 64  # a shorter common prefix is usually just the chat template's opening
_RESTORE_SPEEDUP = 128  # the tokens that are restored in the time that it takes to prefill one
_MAX_EDIT_CANDIDATES = 4  # the conversations that are searched for runs to shift
_DRAFT_RESERVE = 256  # tokens that an eviction frees in addition, since drafts never evict


class _Match(NamedTuple):
    """How much of a prompt one cached conversation can supply."""

    source: Conversation
    common: int
    """The number of tokens at the start of the prompt that the conversation has too."""
    reusable: int
    """How many of the `common` tokens survive a rollback, which may go back to a checkpoint."""
    reusable_in_copy: int
    """How many of the `common` tokens survive a rollback of a copy in another slot."""
    shifts: Sequence[KVShift] = ()

    @property
    def num_cached_tokens(self) -> int:
        return self.reusable + sum(shift.length for shift in self.shifts)


class PrefixCache:
    """Finds the best cache hit for a prompt, in slots, RAM or files, and loads it into a slot.

    The scheduler calls the method `prefetch` until it returns True, then `acquire`, then `advance`
    during the prefill, and `release` when the request ends or is preempted.
    """

    def __init__(self, context: Context, slots: SlotPool, store: ConversationStore) -> None:
        self._context = context
        self._options = context.options
        self._rollback = slots.rollback
        self._keeps_checkpoints = (
            slots.rollback.needs_checkpoints and context.options.ctx_checkpoints
        )
        self._shifter = KVShifter(context, slots.rollback)
        self.slots = slots
        self.store = store

    def shareable_tokens(self, prompt: Tokens, query: CacheQuery) -> int:
        """How many of a prompt's tokens could share the KV cache of a running request."""
        if not query.reuses or not self.slots.can_share:
            return 0
        matches = self._match_all(self.slots.busy, prompt, query)
        return max((each.reusable for each in matches if self._is_hit(each, prompt)), default=0)

    def should_wait_for_prefix(
        self, prompt: Tokens, query: CacheQuery, slot: Slot, tokens: Tokens
    ) -> bool:
        """Whether `prompt` should wait for `slot` to prefill `tokens`, and then reuse a prefix.

        If so, that prefill is told to end a chunk where the two diverge.
        """
        if not query.reuses or not query.may_use(slot) or slot.pending_shifts:
            return False
        common = common_prefix(tokens[:-1], prompt[:-1])
        min_gain = 1 if common in slot.chunk_ends else _MIN_HIT_TOKENS
        if common - len(slot.tokens) < min_gain:
            return False
        slot.end_chunk_at(common)
        return True

    def prefetch(
        self, prompt: Tokens, query: CacheQuery, free_tokens: int, lookup: DiskLookup
    ) -> bool:
        """Advance the disk tier's `lookup` for a prompt, and return whether it can take a slot.

        The folder is searched first, and a file is read only if it is the best hit of all. Both
        happen in the background, and the disk tier wakes the engine when it is time to call again.
        """
        disk = self.store.disk
        if disk and disk.is_backlogged:
            return False
        if not disk or not query.reuses:
            return True
        if not lookup.search:
            lookup.started = time.perf_counter()
            lookup.pending_writes = list(filter(query.may_use, disk.pending_writes))
            lookup.search = disk.search(prompt, query)
        if not lookup.is_done:
            return False
        matches = self._rank_matches(prompt, query, free_tokens, lookup.conversations())
        best = next((match.source for match in matches if self._is_hit(match, prompt)), None)
        if isinstance(best, CacheFileEntry):
            lookup.reads[best] = disk.read(best)
            return False
        return True

    def acquire(
        self, prompt: Tokens, query: CacheQuery, free_tokens: int, lookup: DiskLookup
    ) -> Slot:
        """Take an idle slot, and load the longest cached prefix of `prompt` into it.

        The prefix never includes the last token, whose logits are needed. `free_tokens` is the room
        in the KV cache that the running requests leave.
        """
        # Unlike `prefetch`, this leaves out unread files, since it cannot wait for the disk.
        loaded = [each for each in lookup.conversations() if isinstance(each, SavedConversation)]
        matches = self._rank_matches(prompt, query, free_tokens, loaded) if query.reuses else []
        slot, match = self._placements(matches, prompt, query)
        self.slots.assign(slot, query.scope)
        if slot.key != query.key or not slot.is_continued_by(prompt):
            slot.key = None
        slot.last_key, slot.adapters = query.key, query.adapters
        slot.needs_ram_copy = slot.needs_disk_copy = False
        self._shifter.begin(slot, prompt, match.common, match.shifts)
        if self._keeps_checkpoints:
            slot.chunk_ends = plan_checkpoints(slot, prompt, query, self._options)
            self._plan_checkpoints_around_shifts(slot, prompt)
            # Where this prompt diverges from a cached one, the next prompt may diverge too.
            divergence = max((each.common for each in matches), default=0)
            nearest = max(
                [match.reusable_in_copy, *(n for n in slot.chunk_ends if n <= divergence)]
            )
            if divergence - nearest >= _MIN_HIT_TOKENS:
                slot.end_chunk_at(divergence)
        self.store.fit_budget()
        self.slots.idle.remove(slot)
        return slot

    def advance(self, slot: Slot, tokens: Tokens) -> int:
        """Before a forward pass, take a slot's due checkpoints, and append its due shifted tokens.

        Returns the number of tokens that were appended.
        """
        num_shifted = 0
        self._take_due_checkpoint(slot)
        while shift := self._shifter.due_shift(slot):
            self.make_room_for(shift.length)
            num_shifted += self._shifter.append(slot, tokens, shift)
            self._take_due_checkpoint(slot)
        return num_shifted

    def plan_reply_checkpoint(self, slot: Slot) -> None:
        """Plan the checkpoints during decoding that let KV shifting follow an edit of a reply."""
        if self._keeps_checkpoints and not slot.chunk_ends and not slot.pending_shifts:
            length = len(slot.tokens)
            if length - slot.last_checkpoint >= shifting_interval(length, self._options):
                slot.end_chunk_at(length)

    def shift(self, slot: Slot, tokens: Tokens, kept: int, dropped: int) -> None:
        """Shift a slot's context: keep its first `kept` tokens, and remove the next `dropped`.

        `tokens` are those that remain.
        """
        rest = KVShift(kept + dropped, kept, len(slot.tokens) - kept - dropped)
        self._shifter.begin(slot, tokens, kept, [rest])
        if self._keeps_checkpoints:
            self._plan_checkpoints_around_shifts(slot, tokens)

    def release(
        self, slot: Slot, query: CacheQuery, prompt_length: int, *, is_answered: bool
    ) -> None:
        """Return a request's slot to the idle ones, with its conversation still in it.

        The conversation gets the request's `cache_key` only if `is_answered` is true.
        """
        self._shifter.abandon(slot)
        slot.chunk_ends, slot.state_before_draft, slot.prompt_length = [], None, prompt_length
        if query.key and query.reuses and is_answered:
            for earlier in self.slots_with_key(query.scope, query.key):
                self.slots.empty(earlier)
            slot.key = query.key
        # A keyed request's tokens are not stored without the key, or it could not discard them.
        should_store = query.reuses and len(slot.tokens) > 0 and slot.key == query.key
        slot.needs_ram_copy = slot.needs_disk_copy = should_store
        self.slots.idle.append(slot)

    def slots_with_key(self, scope: str, key: str) -> list[Slot]:
        return [slot for slot in self.slots.idle if slot.has_key(scope, key)]

    def recover(self) -> None:
        """Make every slot's KV cache agree with its tokens again, after a failed forward pass.

        The pass may have written tokens, and changed any recurrent state.
        """
        for slot in self.slots.all:
            self._shifter.abandon(slot)
            self._rollback.recover(slot, len(slot.tokens))

    def make_room_for(self, tokens: int) -> None:
        """Make room for `tokens` new tokens, by truncating the least recently used idle slots."""
        if tokens <= self.slots.num_unused_tokens:
            return
        tokens += min(_DRAFT_RESERVE, self._context.size // 16)
        for slot in self.slots.idle:
            while len(slot.tokens) and tokens > self.slots.num_unused_tokens:
                if self._options.cache_idle_slots:
                    self.store.keep(slot)
                slot.needs_ram_copy = slot.needs_disk_copy = False
                missing = tokens - self.slots.num_unused_tokens
                self._rollback.rewind(slot, max(0, len(slot.tokens) - missing))

    def evict(self, slot: Slot) -> None:
        """Empty an idle slot, after storing its conversation in RAM or on disk."""
        self.store.keep(slot)
        self.slots.empty(slot)

    def replace(self, slot: Slot, saved: SavedConversation) -> None:
        """Evict an idle slot's conversation, and restore a saved one in its place."""
        self.evict(slot)
        self.make_room_for(len(saved.tokens))
        self.slots.restore(saved, slot)

    def _plan_checkpoints_around_shifts(self, slot: Slot, tokens: Tokens) -> None:
        """Plan a checkpoint where the exact prefix ends, and one after each shifted range."""
        if shifts := sorted(slot.pending_shifts):
            exact_end = last_text_boundary(tokens, shifts[0].target)
            for length in (exact_end, *(shift.target_end for shift in shifts)):
                if length > slot.last_checkpoint:
                    slot.end_chunk_at(length)

    def _take_due_checkpoint(self, slot: Slot) -> None:
        if slot.chunk_ends and slot.chunk_ends[0] == len(slot.tokens):
            del slot.chunk_ends[0]
            if self._keeps_checkpoints:
                state = self._context.memory.save(slot.sequence, partial=True)
                slot.add_checkpoint(state, self._options.ctx_checkpoints)
                self.store.fit_budget()

    def _allowed_slots(self, query: CacheQuery) -> list[Slot]:
        """The idle slots that a request may run in: all, unless it has an `id_slot`."""
        return [slot for slot in self.slots.idle if query.slot in (None, slot.sequence)]

    def _match_all(
        self, conversations: Sequence[Conversation], prompt: Tokens, query: CacheQuery
    ) -> Iterator[_Match]:
        """Match `prompt` against each of the `conversations` that `query` may use."""
        allowed = self._allowed_slots(query)
        for source in filter(query.may_use, conversations):
            common = common_prefix(source.tokens, prompt[:-1])
            if not query.min_shift_tokens:
                common = min(common, source.exact_length)
            in_copy = self._rollback.reusable_length_of_copy(source, common)
            reusable = self._rollback.reach(source, common) if source in allowed else in_copy
            yield _Match(source, common, reusable, in_copy)

    def _rank_matches(
        self, prompt: Tokens, query: CacheQuery, free_tokens: int, from_disk: Sequence[Conversation]
    ) -> list[_Match]:
        """Match a prompt with all cached conversations that fit in the KV cache, the best first."""
        busy = self.slots.busy

        def fits(match: _Match) -> bool:
            source = match.source
            if not isinstance(source, Slot) or not self.slots.can_share:
                needed = max(len(source.tokens), len(prompt))
                return needed <= min(free_tokens, self.slots.capacity)
            # A prefix that a running request uses too takes no further room.
            shared = match.reusable
            if source not in busy:
                shared = min(shared, max((source.shares.get(slot, 0) for slot in busy), default=0))
            return len(prompt) - shared <= free_tokens

        def score(match: _Match) -> tuple[float, bool, bool]:
            source = match.source
            restore_cost = 0 if isinstance(source, Slot) else len(source.tokens) / _RESTORE_SPEEDUP
            saving = match.num_cached_tokens - restore_cost
            return saving, not source.is_foreign, _is_next_turn(source, prompt, query)

        cached = [*reversed(self.slots.idle), *busy, *self.store.conversations(), *from_disk]
        matches = list(filter(fits, self._match_all(cached, prompt, query)))
        if query.min_shift_tokens and self._shifter.is_possible:
            matches += self._match_edits(matches, prompt, query)
        return sorted(matches, key=score, reverse=True)

    def _match_edits(
        self, matches: Sequence[_Match], prompt: Tokens, query: CacheQuery
    ) -> Iterator[_Match]:
        """Yield the likeliest `matches` with KV shifts added, in case `prompt` is an edit of one.

        The likeliest are the conversation with the request's key, then the longest common prefixes.
        """
        own = [each for each in matches if each.source.key in (None, query.key)]
        own = [m for m in own if m.source not in self.slots.busy and len(m.source.tokens)]
        own.sort(key=lambda match: (match.source.key is None, -match.common))
        for match in own[:_MAX_EDIT_CANDIDATES]:
            old, new = match.source, prompt[:-1]
            if shifts := self._shifter.plan(old, new, match.common, query.min_shift_tokens):
                yield match._replace(shifts=shifts)

    def _is_hit(self, match: _Match, prompt: Tokens) -> bool:
        """Whether a match saves enough prefill to justify reusing or copying its conversation."""
        cached = match.num_cached_tokens
        enough = min(_MIN_HIT_TOKENS, self._options.slot_prompt_similarity * len(prompt))
        return cached > 0 and (cached >= enough or match.source.is_continued_by(prompt))

    def _placements(
        self, matches: Sequence[_Match], prompt: Tokens, query: CacheQuery
    ) -> tuple[Slot, _Match]:
        """Choose an idle slot, and make it hold the first of `matches` that can be loaded.

        A conversation in an idle slot is continued there if the prompt is its next turn, or if a
        copy would save less. Otherwise it stays cached as it is, and is copied to an empty slot or
        to the least recently used one.
        """
        allowed = self._allowed_slots(query)
        spare = min(allowed, key=lambda slot: len(slot.tokens) > 0)  # empty, or least recently used
        for match in matches:
            source, is_hit = match.source, self._is_hit(match, prompt)
            is_next_turn = _is_next_turn(source, prompt, query)
            # Shifts may come from an unrelated conversation, which is worth more than a few tokens.
            margin = _MIN_HIT_TOKENS if match.shifts else 0
            beats_copy = is_next_turn or match.reusable > match.reusable_in_copy + margin
            stays = source in allowed and is_hit and beats_copy
            if stays or (source is spare and match.num_cached_tokens):
                assert isinstance(source, Slot)
                if not is_next_turn or match.shifts:
                    self.store.keep(source)
                return source, match
            if is_hit and self._try_copy(source, spare):
                return spare, match
        self.evict(spare)
        return spare, _Match(spare, 0, 0, 0)

    def _try_copy(self, source: Conversation, slot: Slot) -> bool:
        """Make an idle slot hold a copy of a conversation, and return whether that worked."""
        try:
            if not isinstance(source, Slot):
                assert isinstance(source, SavedConversation)
                self.store.touch(source)
                self.replace(slot, source)
            elif not self.slots.can_share:
                self.replace(slot, self.slots.capture(source))
            else:
                self.evict(slot)
                self.slots.fork(source, slot)
        except (CacheError, MemoryError) as error:
            logger.warning("A conversation could not be restored, so it is prefilled: %r", error)
            return False
        return True


def _is_next_turn(conversation: Conversation, prompt: Tokens, query: CacheQuery) -> bool:
    """Whether `prompt` continues a conversation that has no `cache_key`, or that of `query`."""
    return conversation.key in (None, query.key) and conversation.is_continued_by(prompt)
