"""Who runs, and how many tokens each request puts into the next pass."""

import time
from collections import deque
from collections.abc import Callable

from paceline.caching.cache import PromptCache
from paceline.caching.slots import shared_cells
from paceline.engine.request import Request
from paceline.engine.turns import Turns
from paceline.native.context import Context

_HEADROOM = 32  # cells that each request should be able to grow by before another is let in


class Scheduler:
    """Requests start in order of arrival. When their replies outgrow the context that they share,
    the newest gives way and waits at the head of the queue; exactness hides that from its reply."""

    def __init__(
        self, context: Context, cache: PromptCache, on_release: Callable[[Request], None]
    ) -> None:
        self._context = context
        self._cache = cache
        self._slots = cache.slots
        self._on_release = on_release
        self._joins = context.options.cont_batching
        self._turns = Turns()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first

    @property
    def free_cells(self) -> int:
        """Those that no running request has or needs for the tokens that it knows."""
        needed = sum(request.context_length for request in self.running)
        slots = [request.slot for request in self.running if request.slot]
        return self._context.cells - needed + shared_cells(slots)

    def is_running(self, key: str | None) -> bool:
        return key is not None and any(request.claim.key == key for request in self.running)

    def schedule(self) -> dict[Request, int]:
        """How many pending tokens each request computes next. Decoding comes before prompts."""
        for request in self.running:
            if request.slot and (shift := request.shift_if_full()):
                self._cache.shift(request.slot, *shift)
        while self.free_cells < 0:
            newest = self.running[-1]
            self.remove(newest)
            self.waiting.appendleft(newest)
        if self._joins or not self.running:
            self._admit()
        budget = self._context.pass_tokens
        shares = {}
        for request in sorted(self._turns.next(self.running), key=lambda r: not r.is_decoding):
            if share := min(self._advance(request), budget):
                shares[request] = share
                budget -= share
        return shares

    def remove(self, request: Request) -> None:
        if request.slot is None:
            self.waiting.remove(request)
            return
        self._on_release(request)
        self.running.remove(request)
        is_answered = len(request.slot.tokens) > 0 and (
            request.computed >= request.prompt_cells or len(request.tokens) > request.prompt_length
        )
        self._cache.release(
            request.slot,
            request.claim,
            request.prompt_cells,
            is_answered=is_answered and not request.error,
        )
        request.leave_slot()

    def _advance(self, request: Request) -> int:
        """Returns the tokens that it can compute in one go."""
        slot = request.slot
        assert slot
        if slot.stops or slot.moves:
            request.count_moved(self._cache.advance(slot, request.context_tokens))
        return min(request.stretch, (slot.next_pause or request.context_length) - request.computed)

    def _admit(self) -> None:
        for request in list(self.waiting) if self._slots.idle else ():
            if not self._slots.is_available(request.claim.slot) or self._has_to_wait(request):
                continue
            tokens, since = request.context_tokens, time.perf_counter()
            growth = sum(min(each.room, _HEADROOM) for each in [*self.running, request])
            free = self.free_cells - (growth if self.running else 0)
            missing = len(tokens) - free
            if missing > 0 and missing > self._cache.shareable(tokens, request.claim):
                break
            slot = self._cache.acquire(tokens, request.claim, free)
            self.waiting.remove(request)
            self.running.append(request)
            request.start(slot, since)
            if request.encoder_input is not None:
                self._context.encode(request.encoder_input)

    def _has_to_wait(self, request: Request) -> bool:
        """For its conversation's turn, or for another request to read what both begin with."""
        if self.is_running(request.claim.key):
            return True
        return self._joins and any(
            self._cache.follows(
                request.context_tokens, request.claim, each.slot, each.context_tokens
            )
            for each in self.running
            if each.slot and not each.is_decoding
        )
