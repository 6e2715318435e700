"""The bookkeeping of the `_many` calls, apart from how they wait."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeAlias

from paceline.api.prompts import Messages
from paceline.api.runtime import Runtime
from paceline.engine.request import Event, Request
from paceline.engine.results import Reply
from paceline.errors import BatchError, PacelineError, PromptError
from paceline.options import RequestOptions

Progress: TypeAlias = bool | Callable[[int, int | None], object]
"""True for a bar on stderr, or a function of the number done and the total, if that is known."""
Outcome: TypeAlias = tuple[int, Event]


class Batch:
    """Keeps a few prompts waiting behind the running ones, and no more."""

    def __init__(
        self,
        runtime: Runtime,
        options: RequestOptions,
        deliver: Callable[[Outcome], None],
        report: Callable[[int], object],
        *,
        is_chat: bool,
    ) -> None:
        self._runtime = runtime
        self._options = options
        self._deliver = deliver
        self._report = report
        self._is_chat = is_chat
        self._cancellations = runtime.cancellations
        self._interruption: Exception | None = None
        self._results: list[Any] = []
        self.in_flight: dict[int, Request] = {}

    @property
    def is_full(self) -> bool:
        return len(self.in_flight) >= 2 * self._runtime.parallel

    @contextmanager
    def reading(self) -> Iterator[None]:
        """If the source of the prompts fails, those already read are still answered."""
        try:
            yield
        except Exception as error:
            self._interruption = error

    def add(self, item: Any) -> None:
        if self._is_cancelled:
            raise PacelineError("The model was told to cancel, or closed.")
        index = len(self._results)
        self._results.append(None)
        try:
            prompt = Messages(item) if self._is_chat else item
            self.in_flight[index] = self._runtime.submit(
                prompt, self._options, lambda event: self._deliver((index, event))
            )
        except PacelineError as error:
            self.receive((index, error))
        if self._is_cancelled:  # in the meantime, and so perhaps without this request
            self.cancel()

    def cancel(self) -> None:
        for request in self.in_flight.values():
            self._runtime.cancel(request)

    @property
    def _is_cancelled(self) -> bool:
        return self._runtime.cancellations != self._cancellations

    def receive(self, outcome: Outcome) -> None:
        index, event = outcome
        self.in_flight.pop(index, None)
        self._results[index] = event if isinstance(event, Exception) else event.reply
        self._report(len(self._results) - len(self.in_flight))

    def results(self, return_errors: bool) -> list[Any]:
        if stop := self._interruption:
            message = f"The batch stopped after {len(self._results)} prompts: {stop!r}"
            raise BatchError(message, self._results) from stop
        failed = [i for i, result in enumerate(self._results) if not isinstance(result, Reply)]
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
    keywords: dict[str, Any],
    deliver: Callable[[Outcome], None],
    progress: Progress,
    *,
    is_chat: bool,
) -> Iterator[Batch]:
    """Cancels whatever is still in flight if the caller is interrupted."""
    if isinstance(items, str | bytes):
        raise PromptError("A batch takes several prompts, not one string.")
    options = runtime.options(keywords)
    with _reporter(progress, len(items) if isinstance(items, Sized) else None) as report:
        batch = Batch(runtime, options, deliver, report, is_chat=is_chat)
        try:
            yield batch
        finally:
            batch.cancel()


@contextmanager
def _reporter(progress: Progress, total: int | None) -> Iterator[Callable[[int], object]]:
    if progress is not True:
        yield lambda done: progress and progress(done, total)
        return
    from rich import console
    from rich import progress as bars

    columns = (*bars.Progress.get_default_columns(), bars.MofNCompleteColumn())
    with bars.Progress(
        *columns, console=console.Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task("Generating", total=total)
        yield lambda done: bar.update(task, completed=done)
