import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import click
import httpx2
import pytest
from click.testing import CliRunner

from paceline import OptionError, ResourceError
from paceline.cli.llama_flags import foreign_flags, strip_llama_flags
from paceline.cli.main import cli
from paceline.cli.serve import serve
from paceline.native.log import capture_log
from paceline.options import LoadOptions, RequestOptions
from paceline.options.server import RouterOptions, ServerOptions
from scripts.llama_source import llama_source
from support.signals import signal_another_thread

OWN = serve.count_values(click.Context(serve))


def llama_server_flags():
    """Yield each flag's spellings, whether it takes a value, and its variable, from the README."""
    for row in (llama_source() / "tools/server/README.md").read_text().splitlines():
        if usage := re.match(r"\| `((?:-[\w.-]+(?:, )?)+)(.*?)` \|", row):
            variable = re.search(r"env: (LLAMA_ARG_\w+)", row)
            yield usage[1].split(", "), bool(usage[2]), variable and variable[1]


def test_every_flag_of_llama_server_is_handled_once_with_its_number_of_values():
    foreign = [(name, bool(flag.num_values)) for flag in foreign_flags() for name in flag.spellings]
    assert len(dict(foreign)) == len(foreign)
    assert not dict(foreign).keys() & OWN.keys()
    theirs = {name: takes for names, takes, _ in llama_server_flags() for name in names}
    assert len(theirs) > 400
    own = {name: bool(values) for name, values in OWN.items()}
    assert theirs.items() - (own | dict(foreign)).items() == set()
    assert dict(foreign).keys() <= theirs.keys()


def test_every_variable_of_llama_server_is_known():
    known = {flag.variable for flag in foreign_flags()}
    for kind in (LoadOptions, RequestOptions, ServerOptions, RouterOptions):
        known |= {kind.env_variable(name) for name in kind.model_fields}
    theirs = {variable for _, _, variable in llama_server_flags() if variable}
    assert theirs - known == {"LLAMA_ARG_LOG_FILE", "LLAMA_ARG_LOG_VERBOSITY"}  # which click reads


def test_the_docs_list_every_unsupported_flag_with_its_reason():
    page = (Path(__file__).parents[2] / "docs/guides/from-llama-server.md").read_text()
    for flag in foreign_flags():
        row = next(line for line in page.splitlines() if flag.reason[1:] in line)
        assert any(f"`{name}`" in row for name in flag.spellings), flag


def test_all_refusals_come_at_once_with_what_to_use(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_DRAFT_MIN", "2")
    monkeypatch.setenv("LLAMA_ARG_CONTEXT_SHIFT", "false")
    with pytest.raises(click.UsageError) as error:
        strip_llama_flags(
            ["--draft_max", "8", "-c", "9", "--spec-synth-len=2", "--cpu-mask", "3"], OWN
        )
    assert error.value.message.splitlines()[1:] == [
        "  LLAMA_ARG_DRAFT_MIN: use --spec-draft-n-min.",
        "  --draft-max: use --spec-draft-n-max.",
        "  --spec-synth-len: made-up acceptance would change the output; use paceline bench.",
    ]


def test_a_flag_beats_a_variable_that_would_be_refused(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_UI_MCP_PROXY", "1")
    assert strip_llama_flags(["--no-ui-mcp-proxy"], OWN) == ([], [])
    with pytest.raises(click.UsageError, match="LLAMA_ARG_UI_MCP_PROXY"):
        strip_llama_flags([], OWN)


def test_tensor_split_may_be_separated_by_slashes():
    assert LoadOptions.parse({"model": "a", "tensor_split": ["3/1"]}).tensor_split == (3, 1)


def test_a_value_is_never_taken_for_a_flag():
    words = ["-r", "--draft", "--prio", "-1", "-fa", "--no-ui-mcp-proxy", "-c", "8"]
    own, warnings = strip_llama_flags(words, OWN)
    assert own == ["-r", "--draft", "-fa", "on", "-c", "8"]
    assert len(warnings) == 1


@contextlib.contextmanager
def running_server(*arguments, **variables):
    command = [sys.executable, "-m", "paceline", "serve", "--port", "0", *map(str, arguments)]
    pipe = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipe) as process:
        try:
            log = ""
            while "Listening on" not in log:
                log += (line := process.stderr.readline())
                assert line, log
            url = re.search(r"Listening on (\S+)", log)[1]
            with httpx2.Client(base_url=url, timeout=60) as client:
                yield process, client, log
        finally:
            process.kill()


def test_a_llama_server_command_line_works_unchanged(tiny, tmp_path):
    (tmp_path / "digits.gbnf").write_text("\ufeffroot ::= [0-9]{4}\r\n")
    flags = (
        "-c 512 -np 2 -ngl 99 -fa on --jinja --no-mmap --mlock --temp 0.3 --top_k 7 --metrics "
        "--spec-type ngram-mod --spec-ngram-mod-n-match 24 --cache-reuse 256 --no-webui "
        "-r a\\n\\x41 "
        f"--grammar-file {tmp_path}/digits.gbnf --log-file {tmp_path}/log "
        f"--host 127.0.0.1,{tmp_path}/api.sock"
    )
    variables = {"LLAMA_ARG_ALIAS": "mine", "LLAMA_ARG_CTX_SIZE": "256", "LLAMA_API_KEY": "k"}
    with running_server("-m", tiny(), *flags.split(), **variables) as (process, client, log):
        assert "Ignoring --spec-ngram-mod-n-match" in log
        assert "--cache-reuse" not in log
        assert client.get("/props").status_code == 401
        client.headers["x-api-key"] = "k"
        assert client.get("/slots").json()[1]["n_ctx"] == 512
        result = client.post("/completion", json={"prompt": "a"}).json()
        assert (result["model"], result["content"].isdigit()) == ("mine", True)
        settings = {"temperature": 0.3, "top_k": 7, "stop": ["a\nA"]}
        assert result["generation_settings"].items() >= settings.items()
        with httpx2.Client(transport=httpx2.HTTPTransport(uds=f"{tmp_path}/api.sock")) as local:
            assert local.get("http://localhost/health").is_success
        process.terminate()
        assert process.wait() == 0
    assert "Request 0, stop" in (tmp_path / "log").read_text()
    assert not (tmp_path / "api.sock").exists()


@pytest.mark.parametrize(("seconds", "tokens"), [(60, 1500), (0, 100_000)])
def test_sigterm_lets_replies_end_for_as_long_as_allowed(tiny, seconds, tokens):
    flags = ["-c", 0, "--drain-seconds", seconds]
    with running_server(tiny(context_length=2**17), *flags) as (process, client, _):
        request = {"prompt": "a", "n_predict": tokens, "ignore_eos": True, "stream": True}
        with client.stream("POST", "/completion", json=request) as response:
            process.send_signal(signal.SIGTERM)
            *_, last = (json.loads(line[6:]) for line in response.iter_lines() if line)
        assert last["tokens_predicted"] == tokens if seconds else last["error"]["code"] == 503
        assert process.wait() == 0
        assert "Traceback" not in process.stderr.read()


def test_signals_are_handled_whichever_thread_gets_them(tiny):
    with running_server(tiny(context_length=2**17), "-c", 0, "--drain-seconds", 1000) as server:
        process, client, _ = server
        request = {"prompt": "a", "n_predict": 100_000, "ignore_eos": True, "stream": True}
        with client.stream("POST", "/completion", json=request) as response:
            signal_another_thread(process, signal.SIGTERM)
            assert "Finishing" in process.stderr.readline()
            signal_another_thread(process, signal.SIGTERM)
            *_, last = (json.loads(line[6:]) for line in response.iter_lines() if line)
        assert last["error"]["code"] == 503
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()


def test_sigterm_while_the_model_loads_ends_the_server(smol, tmp_path):
    path = tmp_path / "api.sock"
    command = [sys.executable, "-m", "paceline", "serve", smol("Q8_0"), "--host", path, "-v"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("llama_model_loader" in line for line in process.stderr)
            assert path.exists()
            process.terminate()
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, path.exists()) == (0, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_libllama_s_log_callback_is_not_lost(number):
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), capture_log():
            ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(number))()
    finally:
        signal.signal(number, previous)


def test_a_grammar_and_a_grammar_file_exclude_each_other(tiny, tmp_path):
    (tmp_path / "a.gbnf").write_text('root ::= "a"')
    flags = ["--grammar", 'root ::= "b"', "--grammar-file", str(tmp_path / "a.gbnf")]
    assert "not both" in CliRunner().invoke(cli, ["serve", str(tiny()), *flags]).output


def test_a_server_that_cannot_start_says_why(tiny, tmp_path):
    def start(*flags):
        previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            CliRunner().invoke(
                cli, ["serve", str(tiny()), *map(str, flags)], catch_exceptions=False
            )
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ResourceError, match="in use"),
    ):
        start("--port", taken.getsockname()[1])
    with pytest.raises(OptionError, match="ssl_key_file"):
        start("--ssl-key-file", tmp_path / "no", "--ssl-cert-file", tmp_path / "no")
    with pytest.raises(OptionError, match="chat_template"):
        start("--port", 0, "--chat-template", "unheard-of")
    with pytest.raises(OptionError, match="Invalid grammar"):
        start("--port", 0, "--grammar", "root ::= (")
