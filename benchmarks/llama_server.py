"""Build and run llama-server, for this machine and from the llama.cpp that Paceline runs on."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import httpx2

from paceline import list_devices
from scripts.backends import BACKEND_ARGUMENTS
from scripts.build import cpu_flags
from scripts.host import SetupError, cache_folder, digest, locked, log, run
from scripts.llama_source import LLAMA_VERSION, llama_source

_CMAKE_ARGUMENTS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)
_BACKEND_OF_DEVICE = {"CUDA0": "cuda", "Vulkan0": "vulkan", "MTL0": "metal"}


def build_llama_server() -> Path:
    """Return the program, for the same back end as Paceline's. An interrupted build resumes."""
    backends = (_BACKEND_OF_DEVICE.get(device.name) for device in list_devices())
    arguments = (*_CMAKE_ARGUMENTS, BACKEND_ARGUMENTS[next(filter(None, backends), "cpu")])
    folder = cache_folder() / "llama-server" / f"{LLAMA_VERSION}-{digest((cpu_flags(), arguments))}"
    program = folder / "llama-server"
    with locked(folder.with_name(f"{folder.name}.lock")):
        if not program.exists():
            log("Compiling llama-server. This takes about 15 minutes on two cores, once.")
            source, work = llama_source(), folder / "work"
            failure = "llama-server could not be built; the reason is above."
            run("cmake", "-S", source, "-B", work / "build", *arguments, failure=failure)
            jobs = f"-j{os.cpu_count()}"
            run("cmake", "--build", work / "build", "-t", "llama-server", jobs, failure=failure)
            (work / "build/bin/llama-server").rename(program)
            shutil.rmtree(work)
    return program


class LlamaServer:
    """A running llama-server on loopback."""

    def __init__(self, model: Path, flags: Sequence[str], threads: int, ctx_size: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        fixed = ["-m", model, "-t", threads, "-c", ctx_size, "--port", port]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = list(map(str, [build_llama_server(), *fixed, *flags]))
        client = httpx2.Client()
        started = time.perf_counter()
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        try:
            with client:
                while not self._is_ready(client):
                    time.sleep(0.02)
        except BaseException:
            self.close()
            raise
        self.start_seconds = time.perf_counter() - started

    def _is_ready(self, client: httpx2.Client) -> bool:
        if self.process.poll() is not None:
            self._log.seek(0)
            raise SetupError(
                f"llama-server stopped:\n{self._log.read()[-2000:].decode(errors='replace')}"
            )
        try:
            return client.get(f"{self.url}/health").is_success
        except httpx2.TransportError:
            return False

    def slot_action(self, action: str, filename: str) -> None:
        """Save slot 0 to a file, or restore it from one."""
        url = f"{self.url}/slots/0?action={action}"
        httpx2.post(url, json={"filename": filename}, timeout=600).raise_for_status()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()
