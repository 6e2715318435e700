"""The manual's examples run, its links resolve, and its reference pages are complete.

Every `python` block runs; one that cannot is marked `py`. Every `sh` block of the README and of the
getting-started page runs, and so does every other page's that begins with `curl`.

An example runs as it is written, except that:

- `./dev` is the `paceline` command of this environment;
- SmolLM2-1.7B, which is too large to download for a test, becomes SmolLM2-135M;
- `./dev serve` is started once for all pages, and addresses are replaced by those of test servers;
- environment variables keep the commands' context and replies short.

`./dev test` is not started again, since it is what runs these tests.
"""

import ast
import contextlib
import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

import paceline
from paceline.cli.main import cli
from support.router import running_router

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
PAGES_RUN_IN_FULL = (README, DOCS / "getting-started.md")
RAG_PAGE = DOCS / "guides/rag.md"  # whose examples use the server that it starts

SERVE = "./dev serve HuggingFaceTB/SmolLM2-135M-Instruct\n"
TEST = "./dev test\n"
URL = "http://127.0.0.1:8080"
ENVIRONMENT = {"LLAMA_ARG_CTX_SIZE": "2048", "LLAMA_ARG_N_PREDICT": "8", "LLAMA_ARG_PORT": "0"}
# Without --fail, curl succeeds whatever the status of the response.
STRICT_CURL = 'curl() { command curl --fail --silent --show-error --noproxy "*" "$@"; }\n'


def page_id(page):
    return str(page.relative_to(ROOT))


def code_blocks(page):
    """Return the language and the code of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def examples(page):
    """Return the blocks that `test_the_examples_run` runs."""

    def runs(language, code):
        if language != "sh":
            return language == "python"
        return code not in (SERVE, TEST) and (page in PAGES_RUN_IN_FULL or code.startswith("curl"))

    return [block for block in code_blocks(page) if runs(*block)]


def shell_script(code):
    code = code.replace("./dev", shlex.join([sys.executable, "-m", "paceline"]))
    return code.replace("SmolLM2-1.7B", "SmolLM2-135M")


@pytest.fixture(scope="module")
def server_url():
    """Start the README's server, and return its address."""
    command = shlex.split(shell_script(SERVE))
    with subprocess.Popen(
        command, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = ""
            while not (listening := re.search(r"Listening on (\S+)", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            yield listening[1]
        finally:
            server.terminate()
            server.communicate()


@pytest.fixture
def with_test_servers(request):
    """Return a function that points an example at test servers, which it starts as needed."""

    @functools.cache
    def start(page):
        if page == RAG_PAGE:
            [command] = [code for _, code in code_blocks(page) if code.startswith("paceline serve")]
            models = command.replace("\\\n", "").split()[2:]
            return servers.enter_context(running_router(*models, **ENVIRONMENT)).url
        return request.getfixturevalue("server_url")

    def point_at_server(code, page):
        assert set(re.findall(r"https?://[\w.:-]+", code)) <= {URL}
        return code.replace(URL, start(page)) if URL in code else code

    with contextlib.ExitStack() as servers:
        yield point_at_server


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=page_id)
def test_the_examples_run(page, with_test_servers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, code in examples(page):
        code = with_test_servers(code, page)
        if language == "python":
            exec(code, {})
            continue
        result = subprocess.run(
            ["bash", "-e", "-c", STRICT_CURL + shell_script(code)],
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, code + result.stderr
        assert result.stdout.strip(), code
        assert '"error"' not in result.stdout, code  # a stream fails with the status 200


@pytest.mark.parametrize("page", PAGES_RUN_IN_FULL, ids=page_id)
def test_the_first_pages_have_no_example_that_is_not_run(page):
    assert set(code_blocks(page)) - set(examples(page)) <= {("sh", SERVE), ("sh", TEST)}
    assert not re.search(r"^( {4}|\t| *```| *~~~)", prose(page), re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def links(page):
    """Return the file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_a_page_and_a_heading(page):
    broken = [
        f"{os.path.relpath(target, ROOT)}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(README)}
    assert [page for page in DOCS.rglob("*.md") if page.resolve() not in linked] == []


def test_the_python_reference_has_every_public_name():
    documented = re.findall(r"`(\w+)[`(]", prose(DOCS / "python.md"))
    methods = [name for name in dir(paceline.LLM) if not name.startswith("_")]
    assert {*paceline.__all__, *methods} - set(documented) == set()


def test_the_command_line_reference_has_every_command():
    documented = re.findall(r"`paceline ([\w-]+)", prose(DOCS / "cli.md"))
    assert set(documented) == set(cli.commands)


def test_the_route_reference_has_every_route_and_no_other(server_url):
    documented = set(re.findall(r"`(GET|POST|DELETE) (/\S*)`", prose(DOCS / "routes.md")))
    with httpx2.Client(base_url=server_url, trust_env=False) as client:
        served = {
            (method.upper(), re.sub(r"{\w+}", "ID", path.replace("{name}", "NAME")))
            for path, operations in client.get("/openapi.json").json()["paths"].items()
            for method in operations
        }
        assert served - documented == set()
        for method, path in documented - served:  # the chat page, and the schema itself
            assert client.request(method, path).status_code == 200, path


def test_troubleshooting_quotes_real_messages():
    """A message is quoted in a table's first column, with an ellipsis for each variable part."""
    strings = "\n".join(
        node.value
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    messages = re.findall(r'^\| "(.+?)" \|', prose(DOCS / "troubleshooting.md"), re.MULTILINE)
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert messages
    assert [part for part in parts if part not in strings] == []
