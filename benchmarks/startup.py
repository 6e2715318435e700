"""The seconds from starting a program to its first token, and its peak memory in MiB."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from benchmarks.llama_server import Server
from benchmarks.sweep import CONTEXT, DRAFT, TARGET, THREADS, server_flags
from paceline.bench.contenders import Peer
from paceline.models import resolve_model


def start_ours() -> tuple[float, float]:
    model, draft = resolve_model(f"{TARGET}:Q4_K_M"), resolve_model(DRAFT)
    flags = f"-p Hello -t {THREADS} -c {CONTEXT} -lv 1 --ignore-eos".split()
    command = [sys.executable, "-m", "paceline", "run", model, "-md", draft, *flags]
    started = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read(30)
        peak = _peak_mib(process.pid)
        process.kill()
    return seconds, peak


def start_peer(setting: str) -> tuple[float, float]:
    model = resolve_model(f"{TARGET}:Q4_K_M")
    with closing(Server(model, server_flags(setting), THREADS, CONTEXT)) as server:
        run = Peer(server.url)("Hello", {"max_tokens": 8})
        return server.start_seconds + run.first_token_seconds, _peak_mib(server.process.pid)


def _peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
