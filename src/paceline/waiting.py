"""Long waits that a signal can end.

The system may hand a signal to any thread, but Python runs its handler only on the main one, and
does not wake that from a wait. So a wait with no end in sight is made in slices.
"""

import math
import time
from collections.abc import Callable

_SLICE = 0.2  # seconds


def wait_in_slices(wait: Callable[[float], object], timeout: float | None = None) -> None:
    """`wait` blocks for at most the seconds that it is given, and returns whether it is over."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > 0 and not wait(min(left, _SLICE)):
        pass
