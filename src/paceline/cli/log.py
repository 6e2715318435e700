"""The log of a command: on stderr, as much as its verbosity asks for."""

import logging
import sys

_LEVELS = (
    logging.CRITICAL,
    logging.ERROR,
    logging.WARNING,
    logging.INFO,
    logging.INFO,
    logging.DEBUG,
)
DEFAULT_VERBOSITY, _TRACE, MOST_VERBOSE = 3, 4, 5


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        return f"Warning: {text}" if record.levelno == logging.WARNING else text


def start_log(verbosity: int = DEFAULT_VERBOSITY, *, verbose: bool = False) -> None:
    verbosity = MOST_VERBOSE if verbose else verbosity
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    root = logging.getLogger("paceline")
    root.handlers = [handler]
    root.propagate = False
    root.setLevel(_LEVELS[verbosity])
    logging.getLogger("paceline.llama").setLevel(_LEVELS[verbosity if verbosity >= _TRACE else 0])


def log_also_to(path: str) -> None:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("paceline").addHandler(handler)
