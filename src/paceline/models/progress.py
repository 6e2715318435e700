"""Progress bars on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Report = Callable[[int], None]
"""Takes how much is done so far."""


def shows_bars(progress: bool | None) -> bool:
    """Unless the caller says, only a terminal gets them."""
    return bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress


def byte_progress(label: str, total: int | None, *, shown: bool) -> AbstractContextManager[Report]:
    return _bar(label, total, shown, in_bytes=True)


def step_progress(label: str, total: int | None, *, shown: bool) -> AbstractContextManager[Report]:
    return _bar(label, total, shown, in_bytes=False)


@contextmanager
def _bar(label: str, total: int | None, shown: bool, *, in_bytes: bool) -> Iterator[Report]:
    if not shown:
        yield lambda _done: None
        return

    from rich import progress
    from rich.console import Console

    amounts = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        if in_bytes
        else [progress.MofNCompleteColumn()]
    )
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *amounts,
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as bars:
        task = bars.add_task(label, total=total)
        yield lambda done: bars.update(task, completed=done)
