import logging

import pytest


@pytest.fixture(autouse=True)
def restore_logging():
    """A command that runs in this process takes the log over."""
    yield
    for name in ("paceline", "paceline.llama"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
