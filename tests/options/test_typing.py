"""mypy and pyright accept the calls that the docs show, and reject wrong options."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.options import LoadOptions, RequestOptions

ROOT = Path(__file__).parents[2]

# The forms that the validators take, besides the type that the option ends up with.
LOAD_KEYWORDS = [
    'n_gpu_layers="all", use_mmap=False, ctx_size=None, flash_attn=True, fit="off"',
    'lora="a.gguf", lora_scaled={"b.gguf": 0.5}, prompt_cache_dir="folder", tensor_split="3,1"',
    'lora=[Path("a.gguf")], lora_scaled=["b.gguf:1", ("c.gguf", 2)], tensor_split=[3, 1]',
    'spec_type=["lookup"], spec_draft_model=Path("a.gguf"), spec_replace={"a": "b"}',
    'override_kv={"a": True, "b": "c"}, control_vector_layer_range=(1, 2), rpc="localhost:1"',
]
REQUEST_KEYWORDS = [
    'temp=0, n_predict=5, stop="a", samplers="top_k;temp", reasoning=False, lora={0: 1}',
    'stop=["a"], logit_bias={1: 2, "a": False}, lora=[{"id": 0, "scale": 1}], spec_type="none"',
    'logit_bias=[(1, 2.0)], grammar_triggers=["a", {"value": "b"}], diffusion_algorithm=2',
]
WRONG_CALLS = [
    'LLM("m", thredas=1)',
    'llm.generate("x", temperature="hot")',
    'llm.generate("x", ctx_size=1)',
    'llm.chat_many([], top_k="many")',
    'AsyncLLM("m", cache_type_k="q9")',
    'AsyncLLM("m").stream("x", temprature=1)',
    'fit("m", temperature=1)',
    'llm.chat("x", json_schema=Cat).parsed.lgs',
    'llm.stream_chat("x", response_format=Cat).result().parsed.lgs',
    'llm.generate_many(["x"], json_schema=list[Cat])[0].parsed[0].lgs',
    'next(llm.chat_as_completed(["x"], json_schema=Cat))[1].parsed.lgs',
]
PREAMBLE = [
    "from pathlib import Path",
    "from paceline import LLM, AsyncLLM, fit",
    'llm = LLM("m")',
    "class Cat: legs: int",
]

# Following imports into the other libraries would take mypy a minute.
MYPY_CONFIG = """
[mypy]
check_untyped_defs = True
follow_imports = skip
ignore_missing_imports = True
[mypy-paceline.*,numpy.*]
follow_imports = silent
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A folder with the Python examples of the docs, and with right.py and wrong.py."""
    folder = tmp_path_factory.mktemp("programs")
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for index, example in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            # pyright does not let a class attribute override a property, such as `Drafter.name`.
            if "(Drafter):" not in example:
                (folder / f"{page.stem.replace('-', '_')}_{index}.py").write_text(example)
    right = [
        *(f'LLM("m", {keywords})' for keywords in LOAD_KEYWORDS),
        *(f'llm.generate("x", {keywords})' for keywords in REQUEST_KEYWORDS),
        'legs: int = llm.chat("x", json_schema=Cat, tools=[print]).parsed.legs',
        'llm.chat("x", json_schema={}).parsed["legs"], llm.chat("x").parsed["legs"]',
    ]
    (folder / "right.py").write_text("\n".join([*PREAMBLE, *right]))
    (folder / "wrong.py").write_text("\n".join([*PREAMBLE, *WRONG_CALLS]))
    assert (folder / "README_0.py").exists()
    return folder


def run_module(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


def mypy_errors(folder):
    (folder / "mypy.ini").write_text(MYPY_CONFIG)
    lines = run_module(folder, "mypy", "--output", "json", ".").splitlines()
    errors = [each for each in map(json.loads, lines) if each["severity"] == "error"]
    return [(each["file"], each["line"], each["message"]) for each in errors]


def pyright_errors(folder):
    (folder / "pyrightconfig.json").write_text('{"typeCheckingMode": "basic"}')
    report = run_module(folder, "basedpyright", "--outputjson", "--pythonpath", sys.executable)
    return [
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"])
        for each in json.loads(report)["generalDiagnostics"]
        if each["severity"] == "error"
    ]


@pytest.mark.parametrize("find_errors", [mypy_errors, pyright_errors])
def test_a_type_checker_rejects_the_wrong_calls_and_nothing_else(programs, find_errors):
    errors = find_errors(programs)
    assert [error for error in errors if error[0] != "wrong.py"] == []
    lines = [*PREAMBLE, *WRONG_CALLS]
    assert {lines[number - 1] for _, number, _ in errors} == set(WRONG_CALLS)


def test_the_forms_that_type_check_are_also_valid():
    for keywords in LOAD_KEYWORDS:
        LoadOptions.parse(eval(f'dict(model="m", {keywords})'))
    for keywords in REQUEST_KEYWORDS:
        RequestOptions.parse(eval(f"dict({keywords})"))
