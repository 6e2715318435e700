"""Models on RPC workers that listen on loopback."""

import contextlib
import json
import logging
import re
import signal
import socket
import struct
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

from paceline import LLM, OptionError, RpcWorker, WorkerError, list_devices
from paceline.cli.run import run
from paceline.native import rpc
from support.signals import signal_another_thread

GREEDY = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}


@contextlib.contextmanager
def start_python(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def worker_command():
    command = "from paceline.cli.rpc_server import rpc_server; rpc_server()"
    return start_python("-c", command, "-p", 0, "-t", 1, "-d", "cpu", "--json")


def address_of(process):
    return json.loads(process.stdout.readline())["address"]


@pytest.fixture(scope="module")
def workers():
    with RpcWorker(port=0, threads=1) as first, RpcWorker(port=0, threads=1) as second:
        yield [first.address, second.address]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(layers=4)


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, spec_type="none", threads=1) as llm:
        return llm.generate("the cat", **GREEDY).token_ids


@pytest.fixture
def workers_with_buffer(caplog):
    """A function that finds in libllama's log the workers that hold a "model" or "KV" buffer."""
    caplog.set_level(logging.DEBUG, "paceline.llama")
    return lambda kind: set(
        re.findall(rf"RPC0\[(\S+)\] {kind} buffer size = +(?!0\.00)\d", caplog.text)
    )


def test_a_model_split_over_two_workers_speculates(
    model, tiny, workers, expected, workers_with_buffer
):
    draft = {"spec_draft_model": tiny(layers=4, noise=0.03), "spec_draft_device": "cpu"}
    with LLM(model, rpc=workers, spec_adaptive=False, threads=1, **draft) as llm:
        reply = llm.generate("the cat", **GREEDY)
    assert workers_with_buffer("model") == workers_with_buffer("KV") == set(workers)
    assert reply.token_ids == expected
    assert 0 < reply.stats.draft_accepted_tokens < reply.stats.draft_tokens
    assert reply.stats.inexact_reason == "an RPC worker computes part of the model"


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({"device": "RPC1"}, [1]),
        ({"tensor_split": "1,0"}, [0]),
        ({"gpu_layers": 2, "device": "RPC0", "kernels": "portable"}, [0]),
        ({"device": "cpu", "spec_draft_device": "RPC1", "spec_draft_model": True}, [1]),
        ({"gpu_layers": 0}, []),
    ],
)
def test_workers_are_placed_like_other_devices(
    model, workers, expected, workers_with_buffer, options, used
):
    if "spec_draft_model" in options:
        options = options | {"spec_draft_model": model}
    with LLM(model, rpc=workers, threads=1, **options) as llm:
        assert llm.generate("the cat", **GREEDY).token_ids == expected
        assert llm.info.exact == ("spec_draft_model" in options or not used)
    assert workers_with_buffer("model") == {workers[index] for index in used}


def test_workers_belong_to_the_loads_that_name_them(model, workers):
    with LLM(model, rpc=workers, threads=1) as spread:
        with LLM(model, threads=1) as local:
            assert local.info.exact
        assert not any(device.is_remote for device in list_devices())
        with pytest.raises(OptionError, match="no device 'RPC1'"):
            LLM(model, rpc=workers[1], device="RPC1")
        with LLM(model, rpc=workers[1], device="RPC0", threads=1) as sharing:
            assert sharing.generate("a", max_tokens=2).token_ids
        assert spread.generate("a", max_tokens=2).token_ids


def test_a_worker_serves_one_client_and_is_free_once_that_closes(model, workers, monkeypatch):
    another_name = workers[0].replace("127.0.0.1", "localhost")
    with LLM(model, rpc=workers[0], threads=1) as _kept, monkeypatch.context() as patch:
        patch.setattr(rpc, "_PATIENCE", 0.1)
        with pytest.raises(WorkerError, match=f"{another_name} gave no answer.*another client"):
            list_devices([another_name])
    assert list_devices([another_name])[-1].description == another_name


def test_list_devices_shows_workers(workers):
    result = CliRunner().invoke(run, ["--list-devices", "--rpc", ",".join(workers)])
    assert re.findall(r"(RPC\d): (\S+)", result.output) == [
        ("RPC0", workers[0]),
        ("RPC1", workers[1]),
    ]


def test_an_absent_worker_is_named(model, workers):
    with RpcWorker(port=0) as closed:
        list_devices([closed.address])  # ggml remembers it from now on
    with pytest.raises(WorkerError, match=f"Cannot reach the RPC worker at {closed.address}"):
        LLM(model, rpc=[workers[0], closed.address])


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"", "is not an RPC worker"),
        (b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n", "is not an RPC worker"),
        (struct.pack("<QBB26x", 28, 11, 0), "speaks version 11.0"),
    ],
)
def test_something_else_on_the_port_is_named(model, answer, message):
    def respond():
        with listener.accept()[0] as client:
            client.recv(64)
            client.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = "{}:{}".format(*listener.getsockname())
        threading.Thread(target=respond, daemon=True).start()
        with pytest.raises(WorkerError, match=f"{address} {message}"):
            LLM(model, rpc=address)


@pytest.mark.parametrize("addresses", ["localhost", "localhost:0", "[::1]:5", "localhost:1," * 2])
def test_a_malformed_list_is_refused(model, addresses):
    with pytest.raises(OptionError, match="Invalid rpc"):
        LLM(model, rpc=addresses)


def test_a_worker_that_cannot_start_says_why(workers):
    with pytest.raises(WorkerError, match="in use; choose another --port"):
        RpcWorker(port=workers[0].partition(":")[2])
    with pytest.raises(OptionError, match="no device 'TPU0'"):
        RpcWorker(port=0, device="TPU0")


def test_a_build_without_rpc_says_how_to_get_it(model, monkeypatch):
    monkeypatch.setattr(rpc.llama, "llama_supports_rpc", lambda: False)
    for start in (lambda: RpcWorker(port=0), lambda: LLM(model, rpc="127.0.0.1:1")):
        with pytest.raises(WorkerError, match="without -DGGML_RPC=OFF"):
            start()


def test_the_cache_keeps_large_tensors(tiny, tmp_path, monkeypatch):
    wide = tiny(width=256, padding=12_000, layers=1)
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path))
    with RpcWorker(port=0, threads=1, cache=True) as worker:
        LLM(wide, rpc=worker.address, threads=1, spec_type="none").close()
    assert [path.stat().st_size > 10 << 20 for path in (tmp_path / "rpc").iterdir()] == [True]


def test_the_command_warns_and_ends_on_ctrl_c():
    with worker_command() as worker:
        described = json.loads(worker.stdout.readline())
        assert described["address"].startswith("127.0.0.1:")
        assert [device["name"] for device in described["devices"]] == ["CPU"]
        signal_another_thread(worker, signal.SIGINT)
        assert worker.wait(60) == 0
        assert "no authentication" in worker.stderr.read()


def test_a_worker_that_ends_in_mid_reply_ends_its_client_with_one_line(tiny, workers):
    endless = [tiny(context_length=2**16), "a", "-c", 0, "-t", 1, "-n", 60_000, "--ignore-eos"]
    with worker_command() as worker:
        address = address_of(worker)
        flags = ["--rpc", f"{address},{workers[0]}", "-lv", 2]
        with start_python("-m", "paceline", "run", *endless, *flags) as client:
            assert client.stdout.buffer.read(1)
            worker.terminate()
            assert worker.wait() == 0
            assert client.wait() == 1
            assert client.stderr.read() == f"Error: The RPC worker at {address} has gone away.\n"
