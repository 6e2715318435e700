"""`./dev check-install`: install Paceline in both ways, and run it outside the checkout."""

import json
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from scripts.build import require_compiler
from scripts.host import CHECKOUT, SetupError, create_venv, log, run
from scripts.wheel import build_wheel

SMOKE_TEST = CHECKOUT / "scripts/smoke_test.py"
ARGUMENTS = ("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "Say hello.", "-n", "8", "--json")
X86_EMULATOR = "qemu-x86_64"


def check_install() -> None:
    require_compiler()
    # With the checkout on PYTHONPATH, a file that an installation lacks would go unnoticed.
    os.environ.pop("PYTHONPATH", None)
    for check in (_check_wheel, _check_git_url):
        with tempfile.TemporaryDirectory(prefix="paceline-install-") as name:
            check(Path(name), create_venv(Path(name, "venv")))


def _check_wheel(scratch: Path, python: Path) -> None:
    wheel = build_wheel("cpu", scratch)  # Only the CPU is exact.
    _install(python, "--only-binary", ":all:", wheel, env={"PATH": str(python.parent)})
    _check_answer(python)
    if platform.machine() == "x86_64":
        _check_older_cpus(python)


def _check_git_url(scratch: Path, python: Path) -> None:
    """Install the last commit, without OpenMP so that this stands in for a Mac's build too."""
    variables = {
        "CMAKE_ARGS": "-DGGML_METAL=OFF -DGGML_OPENMP=OFF",
        # pip clones into TMPDIR. With paths like those in the checkout, ccache has most objects.
        "TMPDIR": str(scratch),
        "CCACHE_BASEDIR": str(scratch.resolve()),
        "SKBUILD_BUILD_DIR": "build/cmake",
    }
    _install(python, f"git+{CHECKOUT.as_uri()}", env=variables)
    _check_answer(python)


def _install(python: Path, *arguments: str | Path, env: dict[str, str]) -> None:
    """Install without the lock file, and so with the newest dependencies, as users do."""
    log(f"Installing {arguments[-1]}.")
    run(
        *(python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments),
        cwd=python.parent,
        env=env,
        failure=f"{arguments[-1]} could not be installed.",
    )


def _check_answer(python: Path) -> None:
    run(python, "-P", SMOKE_TEST, cwd=python.parent, failure="The smoke test failed.")
    answer = _run_paceline(python, *ARGUMENTS)
    text = parse_exact_reply(answer.returncode, answer.stdout)
    log(f"The installed Paceline answers {text!r}.")


def _check_older_cpus(python: Path) -> None:
    """Check that the first CPU with AVX2 runs the wheel, and that an older one gets a message."""
    if not shutil.which(X86_EMULATOR):
        raise SetupError("The check of older CPUs needs Debian's qemu-user.")
    haswell = _run_paceline(python, "doctor", "--json", cpu="Haswell")
    if haswell.returncode or json.loads(haswell.stdout)["facts"]["Instruction set"] != "avx2":
        raise SetupError(f"The wheel fails on a Haswell:\n{haswell.stdout}{haswell.stderr}")
    ivy_bridge = _run_paceline(python, *ARGUMENTS, cpu="IvyBridge")
    if ivy_bridge.returncode != 1 or "needs a CPU with AVX2" not in ivy_bridge.stderr:
        raise SetupError(f"An Ivy Bridge gets no clear message:\n{ivy_bridge.stderr}")
    log("The wheel runs on an emulated Haswell, and explains itself on an Ivy Bridge.")


def _run_paceline(
    python: Path, *arguments: str, cpu: str | None = None
) -> subprocess.CompletedProcess[str]:
    emulator = (X86_EMULATOR, "-cpu", cpu) if cpu else ()
    return subprocess.run(
        [*emulator, python, "-m", "paceline", *arguments],
        cwd=python.parent,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if cpu else None,
        encoding="utf-8",
    )


def parse_exact_reply(status: int, output: str) -> str:
    """Return the text that `paceline run --json` printed. Raise if it failed or was inexact."""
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
