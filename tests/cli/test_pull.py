import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from paceline.cli.models import models
from paceline.cli.pull import pull
from paceline.errors import ModelNotFoundError
from support.hub import stand_in_hub


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with stand_in_hub(tmp_path) as hub:
        hub.add("o/r", {"m-Q4_K_M.gguf": b"GGUF4" * 500, "m-Q8_0.gguf": b"GGUF8" * 900})
        yield hub


def run(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def test_pull_prints_only_the_path():
    result = run(pull, "o/r")
    assert Path(result.stdout.rstrip("\n")).read_bytes() == b"GGUF4" * 500
    assert not result.stderr


def test_pull_passes_on_its_options(hub):
    hub.add("o/private", {"a-mtp.gguf": b"GGUFa", "b-mtp.gguf": b"GGUFbb"}, token="key")
    drafted = json.loads(run(pull, "o/private", "-hft", "key", "--draft", "--json").stdout)
    assert Path(drafted["path"]).name == "a-mtp.gguf"
    named = run(pull, "o/private", "-hft", "key", "-hff", "b-mtp.gguf", "--json")
    assert json.loads(named.stdout)["size_bytes"] == 6
    with pytest.raises(ModelNotFoundError, match="offline"):
        run(pull, "o/r", "--offline")


def test_models_lists_names_that_can_be_used_again(hub):
    hub.plain_files["x.gguf"] = b"GGUF"
    hub.add("o/twins", {"a-Q4_0.gguf": b"GGUFa", "b-Q4_0.gguf": b"GGUFb"})
    for name in ("o/r:q8_0", "o/twins:b-Q4_0", f"{hub.url}/files/x.gguf"):
        run(pull, name)
    assert [line.split() for line in run(models).stdout.splitlines()] == [
        ["NAME", "SIZE", "ORIGIN"],
        [f"{hub.url}/files/x.gguf", "4", "B", "url"],
        ["o/r:Q8_0", "4.5", "kB", "hub"],
        ["o/twins:b-Q4_0", "5", "B", "hub"],
    ]
    for model in json.loads(run(models, "--json").stdout):
        assert run(pull, model["name"], "--offline").stdout == f"{model['path']}\n"


def test_an_empty_cache_gives_a_hint_and_an_empty_list():
    result = run(models)
    assert not result.stdout
    assert "paceline pull" in result.stderr
    assert json.loads(run(models, "--json").stdout) == []
