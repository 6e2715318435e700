import shutil

import pytest

from support.router import no_other_models


@pytest.fixture(autouse=True)
def isolated(tmp_path):
    with no_other_models(tmp_path):
        yield


@pytest.fixture
def folder(tiny, tmp_path):
    """A folder of the three models a, b and c, which can go on generating for a long time."""
    (folder := tmp_path / "models").mkdir()
    for seed, name in enumerate("abc"):
        shutil.copy(tiny(seed=seed, context_length=2**17), folder / f"{name}.gguf")
    return folder
