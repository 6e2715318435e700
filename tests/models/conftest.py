import resource
from contextlib import contextmanager

import pytest

from support.hub import stand_in_hub


@pytest.fixture
def caches(tmp_path):
    return tmp_path / "caches"


@pytest.fixture
def hub(caches):
    with stand_in_hub(caches) as hub:
        yield hub


@pytest.fixture
def disk_full_after():
    """Make the system refuse writes beyond a file size, in child processes too."""

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit
