import functools

import pytest
from hypothesis import HealthCheck, settings

from paceline import pull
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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Write a tiny model once for each set of arguments, and return its path."""

    @functools.cache
    def write(kind="llama", **options):
        return write_model(tmp_path_factory.mktemp(kind) / f"{kind}.gguf", kind, **options)

    return write


@pytest.fixture(scope="session")
def smol():
    """The path of SmolLM2-135M-Instruct in a given quantization."""
    return functools.cache(lambda quant: pull(f"HuggingFaceTB/SmolLM2-135M-Instruct:{quant}"))
