"""The scheduler: which requests run, and how many tokens each gets in the next batch."""

import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from paceline.engine.request import Request
from paceline.kv_cache.disk import DiskLookup
from paceline.kv_cache.prefix_cache import PrefixCache
from paceline.kv_cache.slots import count_shared_tokens
from paceline.native.context import Context

# A request is admitted only if every running request can still grow by this many tokens. Without
# the margin, it would be preempted again after a step or two. The value is a judgement.
_HEADROOM_TOKENS = 32
# How many steps a group of requests runs before the next group has its turn. libllama plans its
# graph again whenever the adapters change, so a turn is several steps. The value is a judgement.
_STEPS_PER_TURN = 8


class Scheduler:
    """Admits and preempts requests, and divides each batch's tokens among those that run.

    A tenant's requests start in order of arrival, and tenants get equal numbers of slots. A
    request is preempted in four cases:

    - The running requests outgrow the KV cache, and it is the newest.
    - It is paused because its client has stopped reading, and another request waits.
    - Its tenant has two slots more than the tenant of a waiting request.
    - It makes a context shift while another tenant waits. Shifts let a reply go on for ever, so
      this request goes to the back of the queue. The others go to the front.

    Preemption does not change an exact reply, since the kernels are batch-invariant.
    """

    def __init__(
        self, context: Context, cache: PrefixCache, on_release: Callable[[Request], None]
    ) -> None:
        self._context = context
        self._cache = cache
        self._slots = cache.slots
        self._on_release = on_release
        self._continuous_batching = context.options.cont_batching
        self._groups = _GroupRotation()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first

    @property
    def num_free_tokens(self) -> int:
        """The KV cache's free tokens, once the running requests have computed all of theirs."""
        needed = sum(request.context_length for request in self.running)
        slots = [request.slot for request in self.running if request.slot]
        return self._context.size - needed + count_shared_tokens(slots)

    def is_running(self, scope: str, key: str) -> bool:
        """Whether a running request has this cache scope and `cache_key`."""
        return _has_cache_key(self.running, scope, key)

    def schedule(self) -> dict[Request, int]:
        """Choose the next batch, as the number of tokens that each request computes in it."""
        for request in list(self.running):
            with _attribute_errors_to(request):
                self._shift_if_full(request)
        if any(not request.is_paused for request in self.waiting):
            for request in [each for each in self.running if each.is_paused]:
                self._preempt(request)
        while self.num_free_tokens < 0:
            paused = (request for request in self.running if request.is_paused)
            self._preempt(next(paused, self.running[-1]))
        if self.waiting and (self._continuous_batching or not self.running):
            self._admit()
        ready = [request for request in self.running if self._begin_step(request)]
        # After a batch has failed, each of its requests gets a batch to itself.
        retried = [request for request in ready if request.runs_alone]
        return self._allocate_tokens(retried[:1] or self._groups.next_group(ready))

    def remove(self, request: Request) -> None:
        """Remove a waiting or running request. The tokens in its slot stay in the prefix cache."""
        if not (slot := request.slot):
            self.waiting.remove(request)
            return
        self._on_release(request)
        self.running.remove(request)
        is_prefilled = len(slot.tokens) > 0 and (
            request.num_computed_tokens >= request.num_prompt_tokens
            or len(request.tokens) > request.prompt_length
        )
        self._cache.release(
            slot,
            request.cache_query,
            request.num_prompt_tokens,
            is_answered=is_prefilled and not request.error,
        )
        request.leave_slot()

    def _shift_if_full(self, request: Request) -> None:
        if request.slot and (shift := request.shift_if_full()):
            self._cache.shift(request.slot, request.context_tokens, *shift)
            if any(each.tenant != request.tenant and not each.is_paused for each in self.waiting):
                self.remove(request)
                self.waiting.append(request)

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)

    def _allocate_tokens(self, requests: list[Request]) -> dict[Request, int]:
        """Spend the batch's token budget on the requests, with decoding before prefill."""
        token_budget = self._context.max_batch_tokens
        # Each request may need one row of logits. Prompt logprobs need a row for every token.
        spare_logit_rows = self._context.max_outputs - len(requests)
        num_scheduled_tokens = {}
        for request in sorted(requests, key=lambda each: not each.is_decoding):
            count = min(_next_chunk_length(request), token_budget)
            if count and request.needs_prompt_logprobs:
                count = min(count, 1 + spare_logit_rows)
                spare_logit_rows -= count - 1
            if count:
                num_scheduled_tokens[request] = count
                token_budget -= count
        return num_scheduled_tokens

    def _begin_step(self, request: Request) -> bool:
        """Take a running request's due checkpoints and KV shifts, and say if it can join the batch.

        This also asks for its grammar's mask. A request whose mask is slow sits out steps, so that
        it does not hold up the others.
        """
        slot, constraint = request.slot, request.sampler.constraint
        assert slot
        with _attribute_errors_to(request):
            if request.cache_query.min_shift_tokens and request.is_decoding:
                self._cache.plan_reply_checkpoint(slot)
            if slot.chunk_ends or slot.pending_shifts:
                request.record_reuse(self._cache.advance(slot, request.context_tokens))
            return not request.is_paused and (constraint is None or constraint.begin_step())

    def _admit(self) -> None:
        """Start as many waiting requests as there are slots and room in the KV cache for."""
        loading: list[Request] = []  # They wait for a cache file, and a slot is kept for each.
        for request in self._waiting_in_fair_order():
            query, idle_slots = request.cache_query, self._slots.idle
            if query.slot is not None and self._slots.all[query.slot] not in idle_slots:
                continue
            is_full = len(idle_slots) <= len(loading)
            victim = self._find_victim(request) if is_full and not loading else None
            if is_full and not victim:
                break
            with _attribute_errors_to(request):
                if self._must_wait(request, loading):
                    continue
                if victim:
                    self._preempt(victim)
                tokens = request.lookup_tokens
                free = self.num_free_tokens - self._headroom_with(request)
                free -= request.context_length - len(tokens)
                missing = len(tokens) - free
                if missing > 0 and missing > self._cache.shareable_tokens(tokens, query):
                    break
                if self._cache.prefetch(tokens, query, free, request.disk_lookup):
                    self._start(request, free)
                else:
                    loading.append(request)

    def _headroom_with(self, request: Request) -> int:
        """The KV cache tokens to keep free for growth if `request` is admitted; 0 if none runs."""
        if not self.running:
            return 0
        requests = [*self.running, request]
        return sum(min(each.tokens_until_full, _HEADROOM_TOKENS) for each in requests)

    def _waiting_in_fair_order(self) -> list[Request]:
        """Sort the waiting requests, each by how many of its tenant's requests are ahead of it."""
        counts = Counter(request.tenant for request in self.running)
        ahead = {}
        for request in self.waiting:
            ahead[request] = counts[request.tenant]
            counts[request.tenant] += 1
        return sorted(self.waiting, key=ahead.__getitem__)

    def _find_victim(self, request: Request) -> Request | None:
        """Find a request to preempt so that `request` gets a slot, or return None.

        It is the newest request of the busiest tenant, if that tenant has at least two slots more.
        """
        counts = Counter(each.tenant for each in self.running)
        tenant, most = counts.most_common(1)[0]
        if most < counts[request.tenant] + 2:
            return None
        return next(each for each in reversed(self.running) if each.tenant == tenant)

    def _must_wait(self, request: Request, loading: list[Request]) -> bool:
        """Whether a waiting request should stay in the queue although a slot is free.

        That is so if it is paused, if another request has its `cache_key`, or if a running request
        is prefilling a prefix that it could then reuse.
        """
        query = request.cache_query
        if request.is_paused or _has_cache_key([*self.running, *loading], query.scope, query.key):
            return True
        return self._continuous_batching and any(
            self._cache.should_wait_for_prefix(
                request.lookup_tokens, query, each.slot, each.context_tokens
            )
            for each in self.running
            if each.slot and not each.is_decoding
        )

    def _start(self, request: Request, free_tokens: int) -> None:
        lookup, request.disk_lookup = request.disk_lookup, DiskLookup()
        started_at = lookup.started or time.perf_counter()
        slot = self._cache.acquire(request.lookup_tokens, request.cache_query, free_tokens, lookup)
        self.waiting.remove(request)
        self.running.append(request)
        request.start(slot, started_at)
        if request.encoder_input is not None:
            self._context.encode(request.encoder_input)


class _GroupRotation:
    """Round-robin among groups of requests that cannot share a batch.

    A batch has one set of adapter scales, and holds either tokens or one media chunk.
    """

    def __init__(self) -> None:
        self._queue: list[Hashable] = []  # the groups' keys; the first has its turn
        self._steps_in_turn = 0

    def next_group(self, requests: Sequence[Request]) -> list[Request]:
        groups: dict[Hashable, list[Request]] = {}
        for request in requests:
            media = request.next_media
            key = (request, media) if media else request.adapter_scales
            groups.setdefault(key, []).append(request)
        # Groups that remain keep their order, and new ones join at the back.
        queue = [key for key in dict.fromkeys([*self._queue, *groups]) if key in groups]
        if queue[:1] != self._queue[:1]:
            self._steps_in_turn = 0
        elif self._steps_in_turn == _STEPS_PER_TURN:
            self._steps_in_turn = 0
            queue = queue[1:] + queue[:1]
        self._queue = queue
        self._steps_in_turn += 1
        return groups[queue[0]] if queue else []


def _has_cache_key(requests: list[Request], scope: str, key: str | None) -> bool:
    return key is not None and any((r.scope, r.cache_query.key) == (scope, key) for r in requests)


def _next_chunk_length(request: Request) -> int:
    """Count the tokens that a running request may compute before its next checkpoint or shift."""
    assert request.slot
    chunk_end = request.slot.next_chunk_end or request.context_length
    return min(request.max_chunk_tokens, chunk_end - request.num_computed_tokens)


@contextmanager
def _attribute_errors_to(request: Request) -> Iterator[None]:
    """Blame `request` for an error in the `with` block, so that the engine ends only that one."""
    try:
        yield
    except Exception as error:
        request.error = error
        raise
