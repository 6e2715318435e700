"""The bookkeeping of a batch of prompts, which `LLM` and `AsyncLLM` share."""

import asyncio
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeAlias

from paceline.engine.request import Event
from paceline.errors import BatchError, PacelineError, PromptError
from paceline.inputs.prompts import AnyPrompt
from paceline.options import RequestOptions
from paceline.progress import progress_bar
from paceline.runtime.base import Runtime
from paceline.runtime.submission import Submission

Progress: TypeAlias = bool | Callable[[int, int | None], object]
"""How to report progress: True for a bar on stderr, or a callback.

The callback gets the number of finished prompts, and the total or None if that is unknown.
"""
ToPrompt: TypeAlias = Callable[[Any], AnyPrompt]
"""A function that makes the prompt for one item of a batch, such as `ChatPrompt`."""


def unchanged(prompt: AnyPrompt) -> AnyPrompt:
    return prompt


class PromptBatch:
    """Tracks the requests and results of one batch, such as a `generate_many` call.

    The caller adds prompts until the batch `is_full`, and then waits. `notify` is called, on any
    thread, with the index of each finished prompt, which the caller passes to `mark_finished`.
    """

    def __init__(
        self,
        runtime: Runtime,
        options: RequestOptions,
        notify: Callable[[int], None],
        report: Callable[[int], object],
    ) -> None:
        self._runtime = runtime
        self._options = options
        self._notify = notify
        self._report = report
        self._cancellations = runtime.cancellations
        self._source_error: Exception | None = None
        self._results: list[Any] = []
        self.in_flight: dict[int, Submission] = {}

    @property
    def is_full(self) -> bool:
        """Whether two requests per slot are in flight, which is enough to keep every slot busy."""
        return len(self.in_flight) >= 2 * self._runtime.parallel

    @property
    def partial_results(self) -> list[Any]:
        """The reply or error of each prompt that was added, or None if it has neither yet."""
        return list(self._results)

    @contextmanager
    def catch_source_errors(self) -> Iterator[None]:
        """Catch an error from the prompts' iterator, so that the earlier prompts still finish.

        The `results` method raises it later, as the cause of a `BatchError`.
        """
        try:
            yield
        except Exception as error:
            self._source_error = error

    def add(self, prompt: AnyPrompt) -> Callable[[], None]:
        """Reserve a prompt's place in the results. Return a function that submits it."""
        index = len(self._results)

        def store_result(event: Event) -> None:
            self._results[index] = event if isinstance(event, Exception) else event.reply
            self._notify(index)

        submission = Submission(self._runtime, store_result)
        if self._runtime.cancellations != self._cancellations:
            raise PacelineError("The model's requests were cancelled, or it was closed.")
        self._results.append(None)
        self.in_flight[index] = submission
        return lambda: submission.submit_or_report(prompt, self._options)

    def cancel(self) -> None:
        for submission in self.in_flight.values():
            submission.cancel()

    def mark_finished(self, index: int) -> int:
        """Count a prompt as finished, and return its index."""
        del self.in_flight[index]
        self._report(len(self._results) - len(self.in_flight))
        return index

    def take(self, index: int, return_errors: bool) -> Any:
        """Remove a finished result and return it, so that a long batch does not keep its replies.

        Without `return_errors`, an error stays for `results` to raise, and this returns None.
        """
        if isinstance(result := self._results[index], Exception) and not return_errors:
            return None
        self._results[index] = None
        return result

    def results(self, return_errors: bool) -> list[Any]:
        """Return the results in order, or raise `BatchError` if they are incomplete or failed."""
        if error := self._source_error:
            message = f"The batch stopped after {len(self._results)} prompts: {error!r}"
            raise BatchError(message, self._results) from error
        failed = [i for i, result in enumerate(self._results) if isinstance(result, Exception)]
        if failed and not return_errors:
            cause = self._results[failed[0]]
            summary = f"{len(failed)} of {len(self._results)} prompts failed"
            raise BatchError(
                f"{summary}, first at index {failed[0]}: {cause}", self._results
            ) from cause
        return self._results


@contextmanager
def open_batch(
    runtime: Runtime,
    items: object,
    options: RequestOptions,
    notify: Callable[[int], None],
    progress: Progress,
) -> Iterator[PromptBatch]:
    """Yield a `PromptBatch`, and cancel its unfinished requests when the `with` block ends.

    A `KeyboardInterrupt` or `CancelledError` from the block gets a `results` attribute, with the
    replies that were finished.
    """
    if isinstance(items, str | bytes):
        raise PromptError("A batch takes several prompts, not one string.")
    with _report_progress(progress, len(items) if isinstance(items, Sized) else None) as report:
        batch = PromptBatch(runtime, options, notify, report)
        try:
            yield batch
        except (KeyboardInterrupt, asyncio.CancelledError) as interruption:
            # Not a subclass: Python's exit status and asyncio's timeouts need the exact type.
            vars(interruption)["results"] = batch.partial_results
            interruption.add_note("Its `results` has the replies that were finished.")
            raise
        finally:
            batch.cancel()


@contextmanager
def _report_progress(progress: Progress, total: int | None) -> Iterator[Callable[[int], object]]:
    if callable(progress):
        yield lambda done: progress(done, total)
        return
    with progress_bar("Generating", total, shown=progress) as update:
        yield update
