"""A context's slots: which are idle, how much KV cache they use, and copying their state."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from paceline.errors import CacheError
from paceline.kv_cache.conversation import SavedConversation, Slot
from paceline.kv_cache.rollback import Rollback
from paceline.native.arrays import StateBytes, Tokens
from paceline.native.context import Context


class DrafterStates(Protocol):
    """Keeps the drafters' state in step when a slot is saved, restored, forked or cleared."""

    def export_states(self, sequence: int, tokens: Tokens) -> Mapping[str, StateBytes]: ...

    def import_states(self, sequence: int, states: Mapping[str, StateBytes]) -> None: ...

    def copy_states(self, source: int, target: int, tokens: Tokens) -> None: ...

    def clear_states(self, sequence: int) -> None: ...


def count_shared_tokens(slots: Sequence[Slot]) -> int:
    """Count the tokens that `slots` hold in duplicate, by sharing prefixes in the KV cache.

    A shared prefix is stored only once, so the slots' lengths overstate their use by this count.
    """
    shared = 0
    for index, slot in enumerate(slots):
        if slot.shares:
            shared += max((slot.shares.get(earlier, 0) for earlier in slots[:index]), default=0)
    return shared


class SlotPool:
    """All slots of a context, with the operations that empty, fork, save and restore one."""

    def __init__(self, context: Context, rollback: Rollback, drafters: DrafterStates) -> None:
        self._context = context
        self._memory = context.memory
        self._drafters = drafters
        self.rollback = rollback
        self.all = [Slot(sequence=sequence) for sequence in range(context.sequences)]
        self.idle = list(self.all)
        """The slots that no request is using, the least recently used first."""
        # A sliding window is never shared, so there must be room for one in each slot.
        windows = context.model.sliding_window * context.sequences
        has_room = not windows or windows + context.max_batch_tokens <= context.size
        self.can_share = context.options.is_unified and not context.model.has_indexer and has_room
        """Whether slots can share the KV cache of a common prefix, instead of copying it."""
        self.capacity = context.size // (1 if context.options.is_unified else context.sequences)
        """The most tokens that one slot can hold."""

    @property
    def busy(self) -> list[Slot]:
        return [slot for slot in self.all if slot not in self.idle]

    @property
    def num_unused_tokens(self) -> int:
        """How many more tokens fit in the KV cache without evicting any from a slot."""
        used = sum(len(slot.tokens) for slot in self.all)
        return self._context.size - used + count_shared_tokens(self.all)

    def empty(self, slot: Slot) -> None:
        """Discard a slot's conversation, without storing it."""
        self.rollback.recover(slot, 0)
        slot.key, slot.last_key, slot.prompt_length = None, None, 0
        slot.needs_ram_copy = slot.needs_disk_copy = False

    def assign(self, slot: Slot, scope: str) -> None:
        """Give an empty slot to a scope, and clear the previous scope's key and drafter state."""
        if scope != slot.scope:
            assert not len(slot.tokens)
            slot.scope, slot.key, slot.last_key = scope, None, None
            self._drafters.clear_states(slot.sequence)

    def fork(self, source: Slot, slot: Slot) -> None:
        """Make an empty slot hold the tokens of `source`, by sharing its KV cache."""
        self.assign(slot, source.scope)
        self._memory.share(source.sequence, slot.sequence)
        slot.copy_from(source)
        for other, shared in [*source.shares.items(), (source, len(source.tokens))]:
            slot.shares[other] = other.shares[slot] = shared
        if self.rollback.needs_checkpoints:
            # This part is copied. A shared sliding window would never be freed, and shared
            # recurrent state would miss a rollback that is still pending.
            state = self._memory.save(source.sequence, partial=True)
            self._load(slot, state, partial=True)
        self._drafters.copy_states(source.sequence, slot.sequence, source.tokens)

    def capture(self, slot: Slot) -> SavedConversation:
        """Copy a slot's conversation out of the context, with its KV cache and drafter states."""
        drafters = self._drafters.export_states(slot.sequence, slot.tokens)
        saved = SavedConversation(state=self._memory.save(slot.sequence), drafters=drafters)
        saved.copy_from(slot)
        return saved

    def restore(self, saved: SavedConversation, slot: Slot) -> None:
        """Load a saved conversation into an empty slot. After a `CacheError` it is still empty."""
        self.assign(slot, saved.scope)
        slot.copy_from(saved)
        self._load(slot, saved.state, partial=False)
        self._drafters.import_states(slot.sequence, saved.drafters)

    def _load(self, slot: Slot, state: StateBytes, *, partial: bool) -> None:
        try:
            self._memory.load(slot.sequence, state, partial=partial)
            if not self.rollback.ends_at(slot, len(slot.tokens)):
                raise CacheError("The saved state does not have the length of its tokens.")
        except CacheError:
            self.empty(slot)
            raise
