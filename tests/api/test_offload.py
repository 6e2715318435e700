"""Offload, with an RPC worker on loopback standing in for a GPU. A device stays registered for
the life of a process, so the client is a child too."""

import json
import socket
import subprocess
import sys
import time

import pytest

WORKER = """
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from paceline.native.devices import list_devices
from paceline.native.library import bind

cpu = next(device for device in list_devices() if device.name == "CPU")
types = (c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
serve = bind("ggml_backend_rpc_start_server", None, *types)
serve(sys.argv[1].encode(), None, 1, 1, byref(c_void_p(cpu.handle)))
"""
CLIENT = """
import json, sys
from ctypes import c_char_p, c_void_p
from paceline import LLM
from paceline.native.library import bind

endpoint, model, draft, cases = sys.argv[1:]
add_server = bind("ggml_backend_rpc_add_server", c_void_p, c_char_p)
bind("ggml_backend_register", None, c_void_p)(add_server(endpoint.encode()))
for options in json.loads(cases):
    with LLM(model, spec_draft_model=draft, spec_adaptive=False, threads=1, **options) as llm:
        reply = llm.generate("the cat", max_tokens=16, temperature=0)
        stats = reply.stats
        print(json.dumps([reply.token_ids, stats.draft_accepted_tokens, stats.device, stats.exact]))
"""


@pytest.fixture
def worker():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    endpoint = f"{address[0]}:{address[1]}"
    process = subprocess.Popen([sys.executable, "-c", WORKER, endpoint], stdout=subprocess.DEVNULL)
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                break
        time.sleep(0.1)
    yield endpoint
    process.kill()
    process.wait()


def test_offloaded_layers_speculate_and_are_reported_as_inexact(worker, tiny):
    on_cpu = [{"device": "none"}, {"gpu_layers": 0}]
    offloaded = [{}, {"device": "RPC0", "gpu_layers": 2}, {"gpu_layers": 2, "kernels": "portable"}]
    arguments = [worker, tiny(), tiny(noise=0.03), json.dumps(on_cpu + offloaded)]
    lines = subprocess.check_output([sys.executable, "-c", CLIENT, *arguments]).splitlines()
    tokens, accepted, devices, exact = zip(*map(json.loads, lines), strict=True)
    assert all(each == tokens[0] for each in tokens)
    assert all(accepted)
    assert devices == ("cpu", "cpu", "gpu", "gpu", "gpu")
    assert exact == (True, True, False, False, False)
