import io
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from paceline import LLM
from paceline.cli.flags import FlagSet
from paceline.cli.llama_flags import strip_llama_flags
from paceline.cli.main import cli, main
from paceline.options import LoadOptions
from paceline.options.base import as_flags
from support.scripted import AUTO_DRAFTERS

COMMAND = [sys.executable, "-m", "paceline", "run"]
GREEDY = ["--temp", "0", "-n", "8"]


def run(*arguments, stdin=b"", **variables):
    """Call `paceline run` in this process, which is faster than a child process."""
    result = CliRunner().invoke(
        cli, ["run", *map(str, arguments)], stdin, env=variables, catch_exceptions=False
    )
    assert result.exit_code == 0, result.stderr
    return result


def as_json(*arguments, **keywords):
    return json.loads(run("--json", "--logprobs", *GREEDY, *arguments, **keywords).stdout)


def test_the_reply_goes_to_stdout_and_the_statistics_to_stderr(tiny):
    result = run(tiny(), "the cat", *GREEDY, "-md", tiny(noise=0.03), "--no-spec-adaptive")
    with LLM(tiny()) as llm:
        expected = llm.chat([{"role": "user", "content": "the cat"}], temperature=0, max_tokens=8)
    assert result.stdout == expected.text + "\n"
    assert f"drafters {'+'.join(AUTO_DRAFTERS)}+draft-simple, exact" in result.stderr
    assert re.search(r"reply 8 at [\d.]+ tokens/s; accepted \d+ of \d+ drafted", result.stderr)
    assert run(tiny(), "a", *GREEDY, "-lv", "1").stderr == ""


def test_spec_replace_takes_two_values_with_escapes():
    flags = ["--spec-replace", "-a\\n", "--b\\\\", "--spec-replace", "é", "\\x41"]
    values = cli.commands["run"].make_context("run", list(flags)).params
    pairs = LoadOptions.parse({"model": "a", **FlagSet(LoadOptions).read(values)}).spec_replace
    assert pairs == (("-a\n", "--b\\"), ("é", "A"))
    assert strip_llama_flags(flags, {"--spec-replace": 2}) == (flags, [])
    assert list(as_flags({"spec_replace": pairs[:1]})) == ["--spec-replace", "-a\n", flags[2]]


def test_raw_json_matches_the_python_api(tiny):
    printed = as_json(tiny(), "--raw", "the cat")
    with LLM(tiny()) as llm:
        expected = llm.generate("the cat", temperature=0, max_tokens=8)
    assert (printed["text"], printed["tokens"]) == (expected.text, expected.token_ids)
    assert printed["timings"]["prompt_n"] == expected.stats.prompt_tokens
    assert (printed["timings"]["predicted_n"], printed["exact"]) == (8, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_pipe_or_file_reads_like_an_argument(tiny, tmp_path, encoding):
    expected = as_json(tiny(), "the café\nsat")["logprobs"]
    data = "the café\r\nsat\r\n".encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(data)
    assert as_json(tiny(), stdin=data)["logprobs"] == expected
    assert as_json(tiny(), "-f", tmp_path / "prompt.txt")["logprobs"] == expected


def test_a_pipe_comes_before_the_argument(tiny):
    together = as_json(tiny(), "question", stdin=b"text\n")
    assert together["logprobs"] == as_json(tiny(), "text\n\nquestion")["logprobs"]
    ignored = as_json(tiny(), "-p", "question", stdin=b"text\n")
    assert ignored["logprobs"] == as_json(tiny(), "question")["logprobs"]


def test_a_raw_prompt_keeps_its_line_ends(tiny, tmp_path):
    text = "a\r\nb\r\nc\rd\r\n"
    expected = as_json(tiny(), "--raw", "-p", text)["logprobs"]
    (tmp_path / "prompt.txt").write_bytes(text.encode())
    assert as_json(tiny(), "--raw", "-f", tmp_path / "prompt.txt")["logprobs"] == expected
    assert as_json(tiny(), "--raw", stdin=text.encode("utf-16"))["logprobs"] == expected


def test_every_file_is_read_in_order(tiny, tmp_path):
    (first := tmp_path / "a.md").write_text("one\n")
    (last := tmp_path / "b.md").write_text("three\n")
    together = as_json(tiny(), "-f", first, "-f", "-", "-f", last, "four", stdin=b"two")
    assert together["logprobs"] == as_json(tiny(), "one\n\ntwo\n\nthree\n\nfour")["logprobs"]


def test_a_second_model_is_not_taken_for_the_prompt(tiny):
    models = str(tiny()), str(tiny(noise=0.03))
    result = CliRunner().invoke(cli, ["run", *models, "a"])
    assert result.exit_code == 2
    assert "Give one model, not both {} and {}.".format(*models) in result.stderr


def test_flags_beat_variables_and_take_llama_cpps_spellings(tiny):
    def startup_log(*flags, **variables):
        return run(*flags, "a", "-n", "1", **variables).stderr

    assert "context 300" in startup_log(tiny(), LLAMA_ARG_CTX_SIZE="300")
    assert "context 400" in startup_log("-m", tiny(), "--ctx_size=400", LLAMA_ARG_CTX_SIZE="300")
    assert "context 2048" in startup_log("-ngl", "-1", "-fa", "on", LLAMA_ARG_MODEL=str(tiny()))
    assert "context 2048" in startup_log(tiny(), LLAMA_ARG_MODEL="missing.gguf")
    assert "kernels stock" in startup_log(tiny(), "-nr")
    assert "kernels stock" in startup_log(tiny(), LLAMA_ARG_NO_REPACK="")
    assert "kernels stock" in startup_log(tiny(), LLAMA_ARG_REPACK="disabled")
    assert "kernels stock" not in startup_log(tiny(), "--repack", LLAMA_ARG_REPACK="0")
    assert as_json(tiny(), "a", "-l", "300+999", "-r", "-x_y")["tokens"] == [300] * 8
    assert "CPU: " in run("--list-devices").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.gguf", "a"], "missing.gguf"),
        ([__file__, "a"], "not a GGUF file"),
        (["MODEL", "a", "--ctx-sise", "9"], "did you mean --ctx-size"),
        (["MODEL", "a", "-ctx"], "Unknown option '-ctx'"),
        (["MODEL", "a", "--top-p", "lots"], "top_p"),
        (["MODEL", "a " * 300, "-c", "256"], "no room for a reply"),
        (["MODEL", "-f", "missing.txt"], "missing.txt: No such file"),
        (["MODEL"], "prompt is empty"),
        ([], "Name a model"),
    ],
)
def test_bad_input_gives_one_line(tiny, arguments, message, monkeypatch, capfd):
    arguments = [str(tiny()) if each == "MODEL" else each for each in arguments]
    monkeypatch.setattr(sys, "argv", ["paceline", "run", "-lv", "2", *arguments])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    with mock.patch("signal.signal"), pytest.raises(SystemExit) as raised:
        main()
    assert raised.value.code in (1, 2)
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_gives_one_line(tiny):
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, tiny(), "-lv", "2", *GREEDY]
        done = subprocess.run(command, input="a", stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "Error: Cannot write the output: No space left on device.\n"


def test_a_closed_pipe_ends_the_run_quietly(tiny):
    command = [*COMMAND, tiny(context_length=32768), "a", "-lv", "2", "--temp", "0"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **pipes) as process:
        process.stdout.read(5)
        process.stdout.close()
        assert process.stderr.read() == b""


def test_embed_reads_every_file_too(tiny, tmp_path):
    (tmp_path / "a.txt").write_bytes("café\r\n\r\ntea".encode("utf-16"))
    arguments = ["embed", str(tiny("bert")), "-f", str(tmp_path / "a.txt"), "-f", "-"]
    lines = CliRunner().invoke(cli, arguments, "milk\n", catch_exceptions=False).stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["café", "tea", "milk"]
