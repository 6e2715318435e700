import io
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from support.router import running_router
from support.serving import serving

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr()

    return run


def test_editing_code(run, smol, tmp_path):
    (file := tmp_path / "area.py").write_text("def area(w, h):\n    return w * h\n")
    out, err = run("edit_code.py", smol("Q8_0"), file, "Add a docstring.")
    assert "def area(" in out
    assert float(re.search(r"([\d.]+) tokens per forward pass", err)[1]) > 1


def test_extracting_records(run, smol):
    out, _ = run("extract.py", smol("Q8_0"), stdin="I love this kettle.\n\nThe lamp broke.\n")
    assert [list(json.loads(line)) for line in out.splitlines()] == [["product", "mood"]] * 2


def test_a_tool_loop(run, smol):
    with serving(smol("Q8_0"), ctx_size=2048) as server:
        out, _ = run("tool_loop.py", server.url, "What is 12 times 34?")
    a, b, product = map(int, re.match(r"multiply\((.+), (.+)\) = (.+)", out).groups())
    assert a * b == product


def test_three_clients_and_three_models_share_one_port(run):
    models = re.findall(r"[\w-]+/[\w-]+(?:Instruct|v2)", (EXAMPLES / "one_port.py").read_text())
    with running_router(*models, "-c", 512) as router:
        out, _ = run("one_port.py", router.url, "How long can I keep a book?")
        assert router.loaded() == sorted(models)
    passage, answer = out.split("\n", 1)
    assert passage == "Passage: Books can be borrowed for three weeks."
    assert answer.strip()
