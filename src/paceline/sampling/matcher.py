"""A reply's place in its grammar, which a worker process keeps."""

import contextlib
import time
from collections.abc import Callable

from paceline.errors import DeadEndError, PacelineError
from paceline.sampling import worker_matcher
from paceline.sampling.worker import GrammarError
from paceline.sampling.worker_pool import Worker, WorkerPool

# The compute thread waits for a worker's calls, in seconds of its processor time: this long for
# one, and over several steps no longer than the allowance for each. A usual call takes under 1 ms.
_PATIENCE = 0.05
_ALLOWANCE_PER_STEP, _MOST_CREDIT = 0.02, 0.1


class Matcher:
    """Holds a worker only while its request runs. Any worker can take over, by compiling the
    grammar again and consuming the reply so far."""

    def __init__(
        self, pool: WorkerPool, grammar: str, tokenize: Callable[[str], list[int]]
    ) -> None:
        """Compiles the grammar, and raises GrammarError if it allows no reply to begin."""
        self._pool = pool
        self._grammar = grammar
        self._tokenize = tokenize
        self._tokens: list[int] = []
        self._sent = 0  # how many of them the worker has
        self._mask: bytes | None = None
        self._ahead: list[tuple[int, bytes]] = []
        """A draft's tokens, each with the mask after it, which is used if the token is kept."""
        self._error: PacelineError | None = None
        self._worker: Worker | None = None
        self._is_computing = False
        self._tries_drafts = True
        self._credit = _MOST_CREDIT
        self._mark = object()
        pool.call(worker_matcher.next_mask, grammar, [], [], answer=tokenize, holder=self._mark)

    def consume(self, tokens: list[int]) -> None:
        self._tokens += tokens
        if self._ahead and [self._ahead[0][0]] == tokens:
            self._mask = self._ahead.pop(0)[1]
        else:
            self._mask, self._ahead = None, []

    def begin_step(self) -> None:
        self._credit = min(self._credit + _ALLOWANCE_PER_STEP, _MOST_CREDIT)

    def is_ready(self) -> bool:
        """Whether `mask` would return or raise at once. A slow mask goes on in the background."""
        if self._mask is not None or self._error:
            return True
        try:
            worker = self._worker
            if worker and self._is_computing:
                has_ended = worker.poll()
            else:
                worker = self._start_mask([])
                has_ended = self._wait(worker)
            self._is_computing = not has_ended
            self._mask = worker.result() if has_ended else None
            return has_ended
        except GrammarError as error:
            self._error = DeadEndError(f"The reply cannot follow its grammar: {error}.")
        except PacelineError as error:
            self._error = error
        return True

    def mask(self) -> bytes:
        """A bit for each token that may come next."""
        while not self.is_ready():
            pass
        if self._error:
            raise self._error
        assert self._mask is not None
        return self._mask

    def mask_after(self, draft: list[int]) -> bytes | None:
        """None if the draft breaks the grammar, or if there is no time, which costs only speed."""
        if not self.is_ready() or self._error:
            return None
        for position, token in enumerate(draft):
            if position == len(self._ahead) or self._ahead[position][0] != token:
                del self._ahead[position:]
                if not (mask := self._try_draft(draft[: position + 1])):
                    return None
                self._ahead.append((token, mask))
        return self._ahead[len(draft) - 1][1] if draft else self._mask

    def release(self) -> None:
        if self._worker:
            self._pool.give_back(self._worker)
        self._worker, self._is_computing = None, False
        self._mask, self._ahead = None, []

    def _try_draft(self, draft: list[int]) -> bytes | None:
        if not self._tries_drafts or self._credit <= 0:
            return None
        worker = self._start_mask(draft)
        with contextlib.suppress(GrammarError):
            if self._wait(worker):
                mask: bytes | None = worker.result()
                return mask
        # The reply may never go that way, so it must neither wait for this nor fail by it.
        worker.kill()
        self._worker, self._tries_drafts = None, False
        return None

    def _start_mask(self, draft: list[int]) -> Worker:
        grammar = None
        if not self._worker:
            self._worker = self._pool.take(self._mark)
            self._worker.answer = self._tokenize
            grammar = None if self._worker.holder is self._mark else self._grammar
            self._sent = 0
        self._worker.start(worker_matcher.next_mask, grammar, self._tokens[self._sent :], draft)
        self._sent = len(self._tokens)
        return self._worker

    def _wait(self, worker: Worker) -> bool:
        if self._credit <= 0:
            return worker.poll()
        has_ended = worker.wait(_PATIENCE, time.monotonic() + 1)  # in case it does not run at all
        self._credit -= min(worker.seconds, _PATIENCE) if has_ended else _PATIENCE
        return has_ended
