"""The step."""

import logging
import time
from collections.abc import Callable, Sequence

from paceline.caching.cache import PromptCache
from paceline.drafting.chain import Chain
from paceline.drafting.protocol import HiddenStates, Verdict
from paceline.drafting.speculator import Speculator
from paceline.engine.counters import Counters
from paceline.engine.request import Request
from paceline.engine.results import Metrics
from paceline.engine.scheduler import Scheduler
from paceline.engine.verify import verify
from paceline.errors import GenerationError
from paceline.native.arrays import Logits
from paceline.native.batch import Span
from paceline.native.context import Context
from paceline.native.hidden import Tap

logger = logging.getLogger(__name__)


class Engine:
    """Not thread-safe: all but `metrics` and `running` belongs to the compute thread."""

    def __init__(self, context: Context, cache: PromptCache, speculator: Speculator) -> None:
        self._context = context
        self._cache = cache
        self._rollback = cache.slots.rollback
        self._speculator = speculator
        self._scheduler = Scheduler(context, cache, speculator.release)
        self._errands: list[tuple[Callable[[Scheduler], bool], Callable[[], None]]] = []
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
            self._run_errands()

    def when(self, is_due: Callable[[Scheduler], bool], errand: Callable[[], None]) -> None:
        """Run an errand between steps, before waiting requests can take what it waits for."""
        self._errands.append((is_due, errand))
        self._run_errands()

    def step(self) -> None:
        """Advance every running request by one pass of the target."""
        try:
            self._step()
        except Exception as error:
            try:
                self._cache.slots.recover()
            finally:
                for request in list(self._scheduler.running or self._scheduler.waiting):
                    request.error = error
                    self._finish(request)
        if self._errands:
            self._run_errands()

    def _step(self) -> None:
        shares = self._scheduler.schedule()
        if not shares or not self._prepare(next(iter(shares))):
            return
        chains = self._draft(shares)
        spans = [_span(request, share, chains.get(request)) for request, share in shares.items()]
        self._cache.make_room(sum(len(span.tokens) for span in spans))

        started, generated = time.perf_counter(), 0
        owners = {request.sequence: request for request in shares}
        for batch in self._rollback.passes(spans):
            for span, logits in zip(batch, self._score(batch), strict=True):
                request = owners[span.sequence]
                end = request.computed + len(span.tokens)
                generated += self._commit(request, end, chains.get(request), logits, len(batch))
                if self._speculator.needs_hidden and not request.error and not span.media:
                    self._pass_on_hidden(request, span, end)
        seconds = time.perf_counter() - started
        if not chains:
            self._speculator.record_prompt(sum(shares.values()), seconds)
        elif len(chains) == len(shares):
            self._speculator.record_pass(list(chains.values()), generated, seconds)
        for request in shares:
            if request.is_finished:
                self._finish(request)

    def _prepare(self, request: Request) -> bool:
        """For a pass with this request and its like. False if its medium could not be encoded."""
        self._context.use(request.blend)
        try:
            if placed := request.next_piece:
                placed.piece.encode()
        except (GenerationError, MemoryError) as error:
            request.error = error
            self._finish(request)
        return not request.error

    def _draft(self, shares: dict[Request, int]) -> dict[Request, Chain]:
        """A chain for each request that is decoding. With the prompt chunks they fit one pass."""
        required = sum(shares.values())
        room = min(
            self._context.pass_tokens - required,
            self._context.pass_outputs - len(shares),
            self._cache.slots.empty_cells - required,
        )
        room = max(room, 0)
        chains = {}
        for request, share in shares.items():
            if request.is_decoding and share == request.pending:
                # The pass yields one token more than it accepts, so the last needs no guess.
                limits = request.bounds.n_max, request.room - 1, self._rollback.draft_room(share)
                chains[request] = Chain(request, request.bounds, min(room, *limits), share)
        self._speculator.draft(list(chains.values()), required, room)
        return chains

    def _score(self, spans: list[Span]) -> list[Logits]:
        for span in spans:
            if span.outputs > 1:
                self._rollback.before_draft(self._cache.slots.all[span.sequence])
        scores = self._context.decode(spans)
        self._passes += 1
        self._requests_in_passes += len(spans)
        return scores

    def _commit(
        self, request: Request, scored: int, chain: Chain | None, logits: Logits, company: int
    ) -> int:
        """Keep what the pass confirmed, take the rest back, and count the tokens generated."""
        assert request.slot
        known = len(request.tokens)
        request.slot.tokens = request.in_context(chain.tokens if chain else request.tokens)[:scored]
        if known == request.prompt_length:
            request.report_progress()
        if not len(logits):
            if not request.pending:
                request.stop_reason = "limit"  # it asked only for its prompt to be read
            return 0

        draft = chain.links if chain else []
        try:
            accepted = verify(request, draft, logits)
        except Exception as error:  # its samplers and its grammar are its own
            request.error, accepted = error, 0
        self._rollback.undo_draft(request.slot, request.context_length - (not request.error))
        generated = request.tokens[known:].tolist()
        if chain:
            self._speculator.observe(chain, Verdict(chain.tokens, logits, accepted), generated)
        request.counters.count_step(draft, accepted, len(generated))
        request.end_step(company, [link.sources for link in draft[:accepted]])
        return len(generated)

    def _pass_on_hidden(self, request: Request, span: Span, end: int) -> None:
        """Only those of the accepted path. The newest token has none yet."""

        def states(taps: Sequence[Tap]) -> HiddenStates:
            rows = self._context.hidden(span.sequence, taps)
            start, kept = end - len(rows), request.context_length - bool(span.outputs)
            return HiddenStates(request.context_tokens, start, rows[: kept - start])

        self._speculator.observe_hidden(request, request.bounds.drafters, states)

    def _run_errands(self) -> None:
        for errand in list(self._errands):
            is_due, run = errand
            if is_due(self._scheduler):
                self._errands.remove(errand)
                run()

    def _finish(self, request: Request) -> None:
        self._scheduler.remove(request)
        self._totals = self._totals.plus(request.counters)
        stats = request.finish(self._context)
        if stats and stats.drafts:
            rates = (f"{each.accepted}/{each.offered}" for each in stats.acceptance_by_position)
            logger.debug("Accepted by position: %s", " ".join(rates))


def _span(request: Request, share: int, chain: Chain | None) -> Span:
    first = request.computed
    if chain:
        tokens = chain.tokens[-share - len(chain.links) :]
        return Span(request.sequence, request.position(first), tokens, 1 + len(chain.links))
    outputs = int(share == request.pending and request.remaining > 0)
    tokens = request.context_tokens[first : first + share]
    if not (placed := request.next_piece):
        return Span(request.sequence, request.position(first), tokens, outputs)
    start, done = request.position(placed.start), first - placed.start
    media = placed.piece.part(start, slice(done, done + share))
    return Span(request.sequence, start, tokens, outputs, media)
