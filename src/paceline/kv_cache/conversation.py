"""The records of a cached conversation: in a slot of the context, or saved outside it."""

import bisect
import hashlib
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np

from paceline.native.arrays import StateBytes, Tokens
from paceline.native.memory import KVRange
from paceline.native.token_ids import last_text_boundary, shared_length

# A chat template may end a prompt with tokens that it leaves out of the next turn's, such as
# <think>. This many are tolerated (judgement).
_MAX_DROPPED_SUFFIX = 4
_FEW_CHECKPOINTS = 4  # With so few, all but the newest are needed for message boundaries.


def common_prefix(first: Tokens, second: Tokens) -> int:
    """The length of two token arrays' longest common prefix that does not end in media tokens."""
    return last_text_boundary(first, shared_length(first, second))


@dataclass(eq=False, kw_only=True)
class Conversation:
    """A sequence of tokens whose KV cache has been computed, and is in a slot, RAM or a file."""

    tokens: Tokens = field(default_factory=lambda: np.empty(0, np.int32))
    checkpoints: Mapping[int, StateBytes] = field(default_factory=dict)
    """Copies of the recurrent or sliding-window state, by the length at which each was taken.
    Conversations share these mappings, so one is replaced and never changed."""
    prompt_length: int = 0
    """The number of prompt tokens of the latest request in this conversation."""
    scope: str = ""
    """The `cache_scope` of its requests. No other scope may use it, or learn that it exists."""
    key: str | None = None
    """The `cache_key` that names this conversation, if it has one."""
    moved_from: int | None = None
    """The position of the first token moved by KV shifting. It and all after it are inexact."""
    is_foreign: bool = False
    """Whether another build, which may round differently, computed some of the KV cache."""
    adapters: tuple[str, ...] = ()
    """The labels of the adapter scales that the KV cache was computed with."""

    @property
    def exact_length(self) -> int:
        """The length of the prefix that KV shifting has not touched."""
        return len(self.tokens) if self.moved_from is None else self.moved_from

    @property
    def checkpoint_lengths(self) -> Collection[int]:
        return self.checkpoints

    @property
    def bytes(self) -> int:
        """The RAM that this conversation takes, apart from the context's own KV cache."""
        return sum(map(len, self.checkpoints.values()))

    def copy_from(self, other: "Conversation") -> None:
        """Copy the fields of `Conversation` from `other`. Fields that subclasses add are left."""
        for each in fields(Conversation):
            setattr(self, each.name, getattr(other, each.name))

    def has_key(self, scope: str, key: str) -> bool:
        return (self.scope, self.key) == (scope, key)

    def is_continued_by(self, tokens: Tokens) -> bool:
        """Whether `tokens` repeat this conversation's latest prompt, as a next turn or retry does.

        They need not repeat its reply, which may then be overwritten.
        """
        prompt_length = min(self.prompt_length, len(self.tokens))
        needed = max(prompt_length - _MAX_DROPPED_SUFFIX, prompt_length // 2 + 1)
        return common_prefix(self.tokens, tokens) >= needed

    def supersedes(self, other: "Conversation") -> bool:
        """Whether this conversation is a later turn of `other`, which then need not be kept."""
        if other.scope != self.scope:
            return False
        if other.key is not None:
            return other.key == self.key
        is_as_exact = self.moved_from is None or self.moved_from >= other.exact_length
        is_alike = is_as_exact and self.adapters == other.adapters
        return is_alike and other.is_continued_by(self.tokens)


class CacheQuery(NamedTuple):
    """The options of a request that concern the prefix cache."""

    reuses: bool = True
    """Whether the request may reuse a cached prefix, and have its own conversation stored."""
    scope: str = ""
    key: str | None = None
    slot: int | None = None
    """The slot that the request must run in (`id_slot`), or None for any."""
    min_shift_tokens: int = 0
    """The fewest consecutive tokens that KV shifting may reuse (`n_cache_reuse`); 0 turns it off.

    With 0, cache hits are exact.
    """
    boundaries: Sequence[int] = ()
    """The token positions in the prompt at which chat messages meet, in rising order."""
    is_chat: bool = False
    """Whether the prompt was rendered from messages, as opposed to a raw prompt."""
    adapters: tuple[str, ...] = ()
    """The labels of the request's adapter scales."""

    def may_use(self, conversation: Conversation) -> bool:
        """Whether a conversation has the request's scope and adapter scales."""
        return conversation.scope == self.scope and conversation.adapters == self.adapters


class KVShift(NamedTuple):
    """A move of `length` consecutive tokens in the KV cache, from index `source` to `target`."""

    source: int
    target: int
    length: int

    @property
    def source_end(self) -> int:
        return self.source + self.length

    @property
    def target_end(self) -> int:
        return self.target + self.length


@dataclass(eq=False, kw_only=True)
class Slot(Conversation):
    """One libllama sequence of a context. Its `tokens` are exactly those in the KV cache."""

    sequence: int
    last_key: str | None = None
    """The `cache_key` of the slot's latest request, kept even when `key` has been cleared."""
    state_before_draft: tuple[int, StateBytes] | None = None
    """The slot's length and recurrent state before the latest draft, for rollback by replay."""
    shares: dict["Slot", int] = field(default_factory=dict)
    """For each other slot, the length of the prefix whose KV cache the two share."""
    chunk_ends: list[int] = field(default_factory=list)
    """The rising token counts at which prefill must end a chunk, for a checkpoint or a fork."""
    pending_shifts: dict[KVShift, KVRange] = field(default_factory=dict)
    """The copies that join the slot once prefill reaches the `target` of their KV shifts."""
    needs_ram_copy: bool = False
    """Whether the slot's conversation is yet to be copied to the RAM tier."""
    needs_disk_copy: bool = False
    """Whether the slot's conversation is yet to be written to the disk tier."""

    @property
    def next_chunk_end(self) -> int | None:
        """The slot length at which the next prefill chunk must end, or None for no limit."""
        targets = (shift.target for shift in self.pending_shifts)
        return min([*self.chunk_ends[:1], *targets], default=None)

    @property
    def last_checkpoint(self) -> int:
        """The length at which the newest checkpoint was taken, or 0 if there is none."""
        return max(self.checkpoints, default=0)

    def end_chunk_at(self, length: int) -> None:
        """Make the prefill end a chunk when the slot holds `length` tokens."""
        if length not in self.chunk_ends:
            bisect.insort(self.chunk_ends, length)

    def add_checkpoint(self, state: StateBytes, max_count: int) -> None:
        self.checkpoints = {**self.checkpoints, len(self.tokens): state}
        if len(self.checkpoints) > max_count:
            self.evict_checkpoint()

    def evict_checkpoint(self) -> None:
        """Drop the checkpoint that saves the least prefill. The newest is kept while others exist.

        So the checkpoint after a long system prompt outlives later ones. Among many, the second
        newest is kept too, since it serves a change of the last few tokens.
        """
        lengths = sorted(self.checkpoints)
        savings = {length: length - before for before, length in itertools.pairwise([0, *lengths])}
        num_protected = 2 if len(lengths) > _FEW_CHECKPOINTS else 1
        evicted = min(lengths[:-num_protected] or lengths, key=savings.__getitem__)
        self.checkpoints = {n: state for n, state in self.checkpoints.items() if n != evicted}

    def forget_from(self, length: int) -> None:
        """Update the slot's records after its KV cache has been truncated to `length` tokens."""
        self.tokens = self.tokens[:length]
        if any(each > length for each in self.checkpoints):
            self.checkpoints = {n: state for n, state in self.checkpoints.items() if n <= length}
        if self.state_before_draft and self.state_before_draft[0] > length:
            self.state_before_draft = None
        if self.moved_from is not None and self.moved_from >= length:
            self.moved_from = None
        for other, shared in list(self.shares.items()):
            self.shares[other] = other.shares[self] = min(shared, length)
            if not length:
                del self.shares[other], other.shares[self]
        self.is_foreign = self.is_foreign and length > 0


@dataclass(eq=False, kw_only=True)
class SavedConversation(Conversation):
    """A conversation with copies of its KV cache and drafter states, to restore into a slot."""

    state: StateBytes = field(default_factory=lambda: np.empty(0, np.uint8))
    drafters: Mapping[str, StateBytes] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return super().bytes + len(self.state) + sum(map(len, self.drafters.values()))


def cache_scope(tenant: str, cache_salt: str | None) -> str:
    """Compute a request's cache scope: a digest of `tenant` and `cache_salt`, or "" for neither.

    A tenant is any string that stands for an API key. The digest is written into cache files, so it
    must not change between releases.
    """
    if not tenant and not cache_salt:
        return ""
    return hashlib.sha256(json.dumps([tenant, cache_salt or ""]).encode()).hexdigest()[:32]
