"""Taking tokens back out of a sequence."""

from abc import ABC, abstractmethod

from paceline.native.context import Context


class Rollback(ABC):
    """How one context's memory returns to an earlier length."""

    undoes_drafts: bool
    """Whether going back into the latest pass is cheap, which speculation depends on."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def rewind(self, sequence: int, held: int, wanted: int) -> int:
        """Cut a sequence of `held` tokens back to `wanted`, or further if the memory cannot stop
        there. Returns the length that is left; the caller computes the rest again."""
        if wanted >= held:
            return held
        length = self._cut(sequence, wanted) if wanted else 0
        if length == 0:
            self._context.remove(sequence)
        return length

    @abstractmethod
    def _cut(self, sequence: int, wanted: int) -> int:
        """Like `rewind`, but 0 leaves it to the caller to empty the sequence."""


class Trim(Rollback):
    """For attention, whose cells can simply be dropped."""

    undoes_drafts = True

    def _cut(self, sequence: int, wanted: int) -> int:
        can_cut = self._window_is_whole(sequence, wanted)
        return wanted if can_cut and self._context.remove(sequence, wanted) else 0

    def _window_is_whole(self, sequence: int, position: int) -> bool:
        """libllama reports a cut as done even when a sliding window has already overwritten cells
        that the next token must see."""
        model = self._context.model
        if not (window := model.sliding_window):
            return True
        is_chunked = model.files.architecture == "llama4"
        needed = position // window * window if is_chunked else max(0, position - window + 1)
        return 0 <= self._context.first_position(sequence) <= needed


class Restart(Rollback):
    """For recurrent state, which holds only its latest value and so can only start over."""

    undoes_drafts = False

    def _cut(self, sequence: int, wanted: int) -> int:
        return 0


def choose_rollback(context: Context) -> Rollback:
    return Restart(context) if context.model.has_recurrent_state else Trim(context)
