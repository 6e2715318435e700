"""Install Paceline as users do, and see it answer from outside the checkout."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from scripts.host import CHECKOUT, SetupError, create_venv, run, say
from scripts.llama_wheel import Recipe, cached_wheel, require_compiler

ARGUMENTS = ("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "Say hello.", "-n", "8", "--json")
BUILD_SERVER = """
from paceline.cli.llama_flags import foreign_flags
from paceline.server.listening import Server, ServerOptions

assert foreign_flags()
Server(ServerOptions(port=0), None).close()
"""


def check_install() -> None:
    require_compiler()
    llama_wheel = cached_wheel(Recipe.for_backend("cpu"))  # Only the CPU is exact.
    # With the checkout on PYTHONPATH, a file that the wheel lacks would go unnoticed.
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory(prefix="paceline-install-") as name:
        scratch = Path(name)
        python = create_venv(scratch / "venv")
        # pip installs from git by way of this very wheel, so one build checks both routes.
        source = f"git+{CHECKOUT.as_uri()}"
        say(f"Building a wheel from {source}, and installing it.")
        pip = (python, "-m", "pip", "--quiet")
        run(
            *pip, "wheel", "--no-deps", source, cwd=scratch, failure="The wheel could not be built."
        )
        wheel = next(scratch.glob("*.whl"))
        run(*pip, "install", llama_wheel, wheel, cwd=scratch, failure="It could not be installed.")
        run(python, "-c", BUILD_SERVER, cwd=scratch, failure="The installed server lacks a file.")
        answer = subprocess.run(
            [python.with_name("paceline"), *ARGUMENTS],
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        say(f"It answers {exact_text(answer.returncode, answer.stdout)!r}.")


def exact_text(status: int, output: str) -> str:
    """The text of a `paceline run --json` that succeeded on Paceline's own kernels."""
    if status:
        raise SetupError(f"The installed `paceline run` exited with status {status}.")
    try:
        reply = json.loads(output)
    except ValueError:
        reply = None
    match reply:
        case {"text": str(text), "exact": True} if text.strip():
            return text
    raise SetupError(f'Expected a JSON object with "text" and "exact": true, but got {output!r}.')
