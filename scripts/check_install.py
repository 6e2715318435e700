"""Install Paceline as users do, and see it answer from outside the checkout."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from scripts.host import CHECKOUT, SetupError, create_venv, run, say
from scripts.llama_wheel import Recipe, cached_wheel, require_compiler

ARGUMENTS = ("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "Say hello.", "-n", "8", "--json")


def check_install() -> None:
    require_compiler()
    llama_wheel = cached_wheel(Recipe.for_backend("cpu"))  # Only the CPU is exact.
    # With the checkout on PYTHONPATH, a file that the wheel lacks would go unnoticed.
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory(prefix="paceline-install-") as name:
        scratch = Path(name)
        for source in (_build_wheel(scratch / "wheel"), f"git+{CHECKOUT.as_uri()}"):
            say(f"Installing {source}.")
            python = create_venv(scratch / "venv")
            run(
                *(python, "-m", "pip", "install", "--quiet", llama_wheel, source),
                cwd=scratch,
                failure=f"pip could not install {source}.",
            )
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


def _build_wheel(folder: Path) -> Path:
    say("Building a wheel.")
    python = create_venv(folder / "venv")
    run(
        *(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, "."),
        failure="Paceline's wheel could not be built.",
    )
    return next(folder.glob("*.whl"))
