import functools
import itertools
import logging
import os
import resource
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from support.hub import stand_in_hub
from support.tiny_models import write_model

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def take_own_cores():
    """Threads that share a core spin while waiting for another. OpenMP counts its cores as it is
    loaded, which another conftest may do before any hook is called."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        index, count = int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[index::count] or cores)


take_own_cores()
# A shell starts background jobs with SIGINT ignored, which child processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Exactness is the CPU's, so a GPU is hidden from ggml and torch, here and in child processes.
if not os.environ.get("PACELINE_TEST_GPU"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", GGML_DISABLE_VULKAN="1", GGML_METAL_DEVICES="0")


@pytest.fixture(scope="module")
def simulated_clock():
    """Give the controller simulated times, in which a draft token costs a tenth of a forward pass.

    It is for tests that assert what the adaptive controller decides, which on the real clock
    depends on how busy the machine is. It applies to models that are loaded after it.
    """
    from paceline.runtime import text

    class SimulatedSpeculator(text.Speculator):
        def __init__(self, *arguments):
            super().__init__(*arguments, clock=itertools.count(step=0.001).__next__)

        def record_prefill(self, tokens, seconds):
            super().record_prefill(tokens, 1 + 0.1 * tokens)

        def record_pass(self, chains, generated, seconds):
            tokens = sum(chain.num_pending_tokens + len(chain.draft_tokens) for chain in chains)
            super().record_pass(chains, generated, 1 + 0.1 * tokens)

    with mock.patch.object(text, "Speculator", SimulatedSpeculator):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Write a tiny model once for each set of arguments, and return its path."""
    paths = {}

    def write(kind="llama", **options):
        if (key := repr((kind, sorted(options.items())))) not in paths:
            paths[key] = write_model(
                tmp_path_factory.mktemp(kind) / f"{kind}.gguf", kind, **options
            )
        return paths[key]

    return write


@pytest.fixture(scope="session")
def smol():
    """The path of SmolLM2-135M-Instruct in a given quantization."""
    from paceline import pull  # OpenMP counts the cores when it is loaded

    return functools.cache(lambda quant: pull(f"HuggingFaceTB/SmolLM2-135M-Instruct:{quant}"))


@pytest.fixture(autouse=True)
def restore_logging():
    """A command that runs in this process takes the log over."""
    yield
    for name in ("paceline", "paceline.llama"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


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
