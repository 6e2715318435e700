"""Test an installed Paceline, with no network and no test tools. Run it with that Python."""

import sys
import tempfile
from pathlib import Path

import psutil

from paceline import LLM
from paceline.bench.doctor import diagnose, write_tiny_model
from paceline.cli.llama_flags import foreign_flags
from paceline.server.listening import ServerOptions, serve_model

THREADS = 3


def check_thread_pool() -> None:
    """Check that ggml's threads outlive a forward pass, and that a second model shares them."""
    process = psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(path := Path(folder, "tiny.gguf"))
        counts = []
        with LLM(path, threads=1, device="cpu") as alone:
            alone.generate("Hello", max_tokens=4)
            before = process.num_threads()
            for _ in range(2):
                with LLM(path, threads=THREADS, device="cpu", spec_draft_model=path) as llm:
                    llm.generate("Hello", max_tokens=4)
                    counts.append(process.num_threads() - before)
    if counts != [THREADS - 1] * 2:
        sys.exit(f"Expected one pool of {THREADS - 1} more threads, but counted {counts}.")


def main() -> None:
    check_thread_pool()
    if not (diagnosis := diagnose()).passed:
        sys.exit(f"The self-test failed: {diagnosis.facts}")
    # These read the data files that generating does not: the table of flags and the web page.
    assert foreign_flags()
    serve_model(ServerOptions(port=0), None).close()


if __name__ == "__main__":
    main()
