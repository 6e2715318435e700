"""The entry point of the `paceline` command."""

import os
import signal
import sys
from typing import NoReturn

from paceline.cli import EXIT_INTERRUPTED
from paceline.errors import PacelineError


def main() -> NoReturn:
    # The imports take most of a second. A KeyboardInterrupt in one would print a traceback, or be
    # turned into an ImportError by an extension module, and there is nothing to clean up yet.
    handler = signal.getsignal(signal.SIGINT)
    if handler is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(EXIT_INTERRUPTED))
    try:
        from paceline.cli.main import main as run_command
    except PacelineError as error:  # libllama cannot be loaded
        sys.exit(f"Error: {error}")

    signal.signal(signal.SIGINT, handler)
    run_command()


if __name__ == "__main__":
    main()
