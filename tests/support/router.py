"""Runs `paceline serve` as a process, as a server of several models is run."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import httpx2
import psutil

from support.serving import eventually


class RunningRouter:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        found = eventually(lambda: re.search(r"Listening on (\S+)", self.log) or process.poll())
        assert process.poll() is None, self.log
        self.url = found[1]
        self.http = httpx2.Client(base_url=self.url, timeout=40, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text()

    def complete(self, model, **fields):
        body = {"model": model, "prompt": "the", "n_predict": 4, "ignore_eos": True, **fields}
        return self.http.post("/completion", json=body)

    def stream_forever(self, model, path="/completion", **fields):
        body = {"model": model, "prompt": "the", "ignore_eos": True, "stream": True, **fields}
        return self.http.stream("POST", path, json=body)

    def statuses(self):
        return {each["id"]: each["status"] for each in self.http.get("/models").json()["data"]}

    def loaded(self):
        return sorted(each["name"] for each in self.http.get("/api/ps").json()["models"])

    def busy_slots(self, model):
        slots = self.http.get("/slots", params={"model": model}).json()
        return sum(slot["is_processing"] for slot in slots)

    def children(self):
        return psutil.Process(self.process.pid).children()


@contextlib.contextmanager
def running_router(*arguments, **variables):
    command = [sys.executable, "-m", "paceline", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(command, env=os.environ | variables, stderr=log)
        try:
            router = RunningRouter(process, Path(log.name))
            with router.http:
                yield router
            assert "Traceback" not in router.log
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def no_other_models(folder):
    """Hide the models of this machine from the servers that start during the block."""
    names = ("HOME", "LLAMA_CACHE", "OLLAMA_MODELS", "PACELINE_CACHE")
    with mock.patch.dict(os.environ, {name: str(folder / name.lower()) for name in names}):
        yield
