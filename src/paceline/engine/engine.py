"""The step."""

import logging
import time

from paceline.caching.slots import SlotPool
from paceline.drafting.chain import Chain
from paceline.drafting.protocol import Verdict
from paceline.drafting.speculator import Speculator
from paceline.engine.counters import Counters
from paceline.engine.request import Request
from paceline.engine.results import Metrics
from paceline.engine.scheduler import Scheduler
from paceline.engine.verify import verify
from paceline.native.arrays import Logits
from paceline.native.context import Context, Span

logger = logging.getLogger(__name__)


class Engine:
    """Not thread-safe: all but `metrics` and `running` belongs to the compute thread."""

    def __init__(self, context: Context, speculator: Speculator, *, joins: bool = True) -> None:
        self._context = context
        self._speculator = speculator
        self._slots = SlotPool(context)
        self._scheduler = Scheduler(context, self._slots, speculator.release, joins=joins)
        self._totals = Counters()
        self._passes = self._requests_in_passes = 0

    @property
    def requests(self) -> list[Request]:
        return [*self._scheduler.running, *self._scheduler.waiting]

    @property
    def running(self) -> list[Request]:
        return list(self._scheduler.running)

    @property
    def is_idle(self) -> bool:
        return not self._scheduler.running and not self._scheduler.waiting

    @property
    def metrics(self) -> Metrics:
        return Metrics(
            **self._totals.fields(),
            passes=self._passes,
            requests_in_passes=self._requests_in_passes,
            requests_running=len(self._scheduler.running),
            requests_waiting=len(self._scheduler.waiting),
        )

    def add(self, request: Request) -> None:
        self._scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """End a request with what it has. Its slot keeps the prefix for the next."""
        if not request.is_finished:
            request.stop_reason = "cancelled"
            self._finish(request)

    def step(self) -> None:
        """Advance every running request by one pass of the target."""
        try:
            self._step()
        except Exception as error:
            self._slots.clear()
            for request in list(self._scheduler.running or self._scheduler.waiting):
                request.error = error
                self._finish(request)

    def _step(self) -> None:
        shares = self._scheduler.schedule()
        chains = self._draft(shares)

        started = time.perf_counter()
        spans = [_span(request, share, chains.get(request)) for request, share in shares.items()]
        self._slots.make_room(sum(len(span.tokens) for span in spans))
        scores = self._context.decode(spans)
        self._passes += 1
        self._requests_in_passes += len(spans)

        generated = 0
        for request, span, logits in zip(shares, spans, scores, strict=True):
            generated += self._commit(request, span, chains.get(request), logits, len(shares))
        seconds = time.perf_counter() - started
        if not chains:
            self._speculator.record_prompt(sum(shares.values()), seconds)
        elif len(chains) == len(shares):
            self._speculator.record_pass(list(chains.values()), generated, seconds)
        for request in shares:
            if request.is_finished:
                self._finish(request)

    def _draft(self, shares: dict[Request, int]) -> dict[Request, Chain]:
        """A chain for each request that is decoding. With the prompt chunks they fit one pass."""
        required = sum(shares.values())
        room = min(
            self._context.pass_tokens - required,
            self._context.pass_outputs - len(shares),
            self._scheduler.free_cells - self._slots.idle_cells,
        )
        room = max(room, 0)
        chains = {
            # The pass yields one token more than it accepts, so the last needs no guess.
            request: Chain(
                request, request.bounds, min(request.bounds.n_max, request.remaining - 1, room)
            )
            for request in shares
            if request.is_decoding
        }
        self._speculator.draft(list(chains.values()), required, room)
        return chains

    def _commit(
        self, request: Request, span: Span, chain: Chain | None, logits: Logits, company: int
    ) -> int:
        """Keep what the pass confirmed, take the rest back, and count the tokens generated."""
        assert request.slot
        known, scored = len(request.tokens), span.start + len(span.tokens)
        request.slot.tokens = chain.tokens if chain else request.tokens[:scored]
        if known == request.prompt_length:
            request.report_progress()
        if not span.outputs:
            if not request.pending:
                request.stop_reason = "limit"  # it asked only for its prompt to be read
            return 0

        draft = chain.links if chain else []
        try:
            accepted = verify(request, draft, logits)
        except Exception as error:  # its samplers and its grammar are its own
            request.error, accepted = error, 0
        self._slots.rewind(request.slot, len(request.tokens) - (not request.error))
        generated = request.tokens[known:].tolist()
        if chain:
            self._speculator.observe(chain, Verdict(chain.tokens, logits, accepted), generated)
        request.counters.count_step(draft, accepted, len(generated))
        request.end_step(company, [link.sources for link in draft[:accepted]])
        return len(generated)

    def _finish(self, request: Request) -> None:
        self._scheduler.remove(request)
        self._totals = self._totals.plus(request.counters)
        stats = request.finish(self._context)
        if stats and stats.drafts:
            rates = (f"{each.accepted}/{each.offered}" for each in stats.acceptance_by_position)
            logger.debug("Accepted by position: %s", " ".join(rates))


def _span(request: Request, share: int, chain: Chain | None) -> Span:
    start = request.computed
    if chain:
        return Span(request.sequence, start, chain.tokens[start:], 1 + len(chain.links))
    wants_token = share == request.pending and request.remaining > 0
    return Span(request.sequence, start, request.tokens[start : start + share], int(wants_token))
