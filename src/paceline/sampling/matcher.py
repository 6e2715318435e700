"""A reply's place in its grammar, which a worker process keeps."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from paceline.errors import DeadEndError, PacelineError
from paceline.sampling import worker_matcher
from paceline.sampling.worker import GrammarError
from paceline.sampling.worker_pool import Worker, WorkerPool

Result = TypeVar("Result")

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
        self._error: PacelineError | None = None
        self._worker: Worker | None = None
        self._is_computing = False
        self._tries_drafts = True
        self._credit = _MOST_CREDIT
        self._mark = object()
        worker = pool.take()
        worker.answer = tokenize
        try:
            worker.call(worker_matcher.next_mask, grammar, [])
        finally:
            pool.give_back(worker, self._mark)

    def consume(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._mask = None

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
                worker = self._start_mask()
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

    def try_draft(self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """Ask the worker about a draft. None if it has no time, which can cost only speed."""
        if not self._tries_drafts or self._credit <= 0 or not self.is_ready() or self._error:
            return None
        if not (worker := self._worker):
            return None
        worker.start(function, *arguments)
        try:
            if self._wait(worker):
                result: Result = worker.result()
                return result
        except GrammarError:
            pass
        # The reply may never go that way, so it must neither wait for this nor fail by it.
        self._tries_drafts = False
        self.release()
        return None

    def release(self) -> None:
        if self._worker:
            self._pool.give_back(self._worker)
        self._worker, self._is_computing = None, False

    def _start_mask(self) -> Worker:
        grammar = None
        if not self._worker:
            self._worker = self._pool.take(self._mark)
            self._worker.answer = self._tokenize
            grammar = None if self._worker.holder is self._mark else self._grammar
            self._sent = 0
        self._worker.start(worker_matcher.next_mask, grammar, self._tokens[self._sent :])
        self._sent = len(self._tokens)
        return self._worker

    def _wait(self, worker: Worker) -> bool:
        if self._credit <= 0:
            return worker.poll()
        has_ended = worker.wait(_PATIENCE)
        self._credit -= min(worker.seconds, _PATIENCE) if has_ended else _PATIENCE
        return has_ended
