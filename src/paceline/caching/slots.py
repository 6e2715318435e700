"""The sequences of a context, and the prefixes that they keep for later requests."""

from dataclasses import dataclass, field

import numpy as np

from paceline.caching.rollback import choose_rollback
from paceline.native.arrays import Tokens
from paceline.native.context import Context

# A smaller share of a prompt is usually just the chat template's opening, and not worth the
# conversation that reusing it would overwrite.
_WORTHWHILE_SHARE = 0.1
# Drafts use only empty cells, so a cache that has to give way leaves some for them.
_SPARE_CELLS = 256


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


@dataclass(eq=False)
class Slot:
    sequence: int
    tokens: Tokens = field(default_factory=lambda: np.empty(0, np.int32))
    """Exactly those whose state is in the memory."""


class SlotPool:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.rollback = choose_rollback(context)
        self._slots = [Slot(sequence) for sequence in range(context.sequences)]
        self._idle = list(self._slots)  # least recently used first

    @property
    def idle_cells(self) -> int:
        return sum(len(slot.tokens) for slot in self._idle)

    def idle(self, sequence: int | None = None) -> list[Slot]:
        """All that are idle, or only that one."""
        return [slot for slot in self._idle if sequence in (None, slot.sequence)]

    def acquire(self, prompt: Tokens, *, reuse: bool, sequence: int | None = None) -> Slot:
        """An idle slot that holds as much of `prompt` as possible, and nothing else. The last
        token is always left to compute, for its logits."""
        choices = self.idle(sequence)
        shared = {slot: common_prefix(slot.tokens, prompt[:-1]) * reuse for slot in choices}
        slot = max(choices, key=shared.__getitem__)
        loses_most = shared[slot] < len(slot.tokens) / 2
        if not shared[slot] or (loses_most and shared[slot] < _WORTHWHILE_SHARE * len(prompt)):
            slot = min(choices, key=lambda idle: len(idle.tokens) > 0)
        self._idle.remove(slot)
        self.rewind(slot, shared[slot])
        return slot

    def release(self, slot: Slot) -> None:
        self._idle.append(slot)

    def rewind(self, slot: Slot, length: int) -> None:
        """Keep at most `length` tokens."""
        slot.tokens = slot.tokens[: self.rollback.rewind(slot.sequence, len(slot.tokens), length)]

    def make_room(self, cells: int) -> None:
        """Free this many cells, from the ends of the idle slots that have waited longest."""
        missing = cells - self._context.cells + sum(len(slot.tokens) for slot in self._slots)
        if missing > 0:
            missing += min(_SPARE_CELLS, self._context.cells // 16)
        for slot in self._idle:
            if missing <= 0:
                break
            held = len(slot.tokens)
            self.rewind(slot, max(0, held - missing))
            missing -= held - len(slot.tokens)

    def clear(self) -> None:
        """Forget everything: after a failed pass, nobody knows what the memory holds."""
        self._context.clear()
        for slot in self._slots:
            slot.tokens = slot.tokens[:0]
