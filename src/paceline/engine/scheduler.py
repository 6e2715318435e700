"""Who runs, and how many tokens each request puts into the next pass."""

from collections import deque
from collections.abc import Callable

from paceline.caching.slots import SlotPool
from paceline.engine.request import Request
from paceline.native.context import Context

_HEADROOM = 32  # cells that each request should be able to grow by before another is let in


class Scheduler:
    """Requests start in order of arrival. When their replies outgrow the context that they share,
    the newest gives way and waits at the head of the queue; exactness hides that from its reply."""

    def __init__(
        self,
        context: Context,
        slots: SlotPool,
        on_release: Callable[[Request], None],
        *,
        joins: bool,
    ) -> None:
        self._context = context
        self._slots = slots
        self._on_release = on_release
        self._joins = joins
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first

    @property
    def free_cells(self) -> int:
        """Those that no running request has or needs for the tokens that it knows."""
        return self._context.cells - sum(len(request.tokens) for request in self.running)

    def schedule(self) -> dict[Request, int]:
        """How many pending tokens each request computes next. Decoding comes before prompts."""
        while self.free_cells < 0:
            newest = self.running[-1]
            self.remove(newest)
            self.waiting.appendleft(newest)
        if self._joins or not self.running:
            self._admit()
        budget = self._context.pass_tokens
        shares = {}
        for request in sorted(self.running, key=lambda request: not request.is_decoding):
            if share := min(request.pending, budget):
                shares[request] = share
                budget -= share
        return shares

    def remove(self, request: Request) -> None:
        if request.slot is None:
            self.waiting.remove(request)
            return
        self._on_release(request)
        self.running.remove(request)
        self._slots.release(request.slot)
        request.leave_slot()

    def _admit(self) -> None:
        for request in list(self.waiting) if self._slots.idle() else ():
            if not self._slots.idle(request.wanted_slot):
                continue
            growth = sum(min(each.remaining, _HEADROOM) for each in [*self.running, request])
            if self.running and len(request.tokens) + growth > self.free_cells:
                break
            reuse = request.reuses_cache and request.encoder_input is None
            slot = self._slots.acquire(request.tokens, reuse=reuse, sequence=request.wanted_slot)
            self.waiting.remove(request)
            self.running.append(request)
            request.start(slot)
            if request.encoder_input is not None:
                self._context.encode(request.encoder_input)
