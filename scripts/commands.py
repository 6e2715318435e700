"""The command line of `./dev`."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from scripts.backends import BACKEND_ARGUMENTS
from scripts.check_gpu import check_gpu
from scripts.check_install import check_install
from scripts.check_kernels import check_kernels
from scripts.environment import VENV, set_up
from scripts.host import CHECKOUT, SetupError, log
from scripts.lock_file import check_lock_file, update_lock_file
from scripts.simde import simde_variables
from scripts.wheel import build_wheel

COMMANDS = """\
commands:
  run MODEL [PROMPT]   `paceline run`; every other paceline command works likewise
  test [ARGUMENTS]     run pytest
  lint                 run ruff, mypy, import-linter and clang-format; check the lock file
  race --prompts FILE  benchmark against llama-server, which it builds
  setup [--tools]      only bring .venv up to date, with the development tools if asked
  wheel                build a self-contained wheel, in dist/
  lock [ARGUMENTS]     update requirements.lock; arguments go to `uv pip compile`
  check-kernels        run the kernels under the sanitizers, and on an emulated Arm
  check-install        install the wheel and the git URL, and run a real model on each
  check-gpu            test and benchmark a GPU, without a network; see its --help
"""
PROGRAMS = VENV / "bin"
TWO_WORKERS = ("-n", "2", "--dist", "loadfile")
CPP_SUFFIXES = {".c", ".cpp", ".h", ".hpp"}


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    try:
        _dispatch(options.command, options.backend, options.tools)
    except (SetupError, OSError) as error:
        log(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse the options of `./dev` itself. `command` keeps the rest of the line as it is."""
    parser = argparse.ArgumentParser(
        prog="./dev",
        usage="%(prog)s [--backend NAME] COMMAND ...",
        description="Run, test or check Paceline from this checkout, setting up .venv first.",
        epilog=COMMANDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--backend",
        choices=BACKEND_ARGUMENTS,
        help="at first, the best that this machine can build; .venv remembers the choice",
    )
    parser.add_argument("--tools", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    match options.command:
        case []:
            parser.exit(2, parser.format_help())
        case ["setup" | "wheel" | "lint" | "check-kernels" | "check-install" as name, *rest]:
            if parser.parse_args(rest, options).command:
                parser.error(f"{name} takes no arguments")
            options.command = [name]
    return options


def _dispatch(command: list[str], backend: str | None, dev_tools: bool) -> None:
    if command[0] not in ("lock", "wheel", "check-install", "check-gpu"):
        needs_tools = command[0] in ("test", "race", "lint", "check-kernels")
        backend = set_up(backend, dev_tools=dev_tools or needs_tools, command=command).backend
    match command:
        case ["setup"]:
            log(f"{VENV} is ready, with the {backend} back end.")
        case ["wheel"]:
            build_wheel(backend)
        case ["check-gpu", *arguments]:
            check_gpu(backend, arguments)
        case ["lock", *arguments]:
            update_lock_file(arguments)
        case ["test", *arguments]:
            os.environ.update(simde_variables())
            # Otherwise each child process of the tests would compile its imports again.
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
            os.chdir(CHECKOUT)
            _exec_python(PROGRAMS / "pytest", *TWO_WORKERS, *arguments)
        case ["race", *arguments]:
            os.environ["PYTHONPATH"] = str(CHECKOUT)
            _exec_python("-m", "benchmarks.race", *arguments)
        case ["lint"]:
            _lint()
        case ["check-kernels"]:
            check_kernels()
        case ["check-install"]:
            check_install()
        case _:
            _exec_python(PROGRAMS / "paceline", *command)


def _exec_python(*arguments: str | Path) -> NoReturn:
    """Replace this process with .venv's Python, which takes over its streams and signals."""
    os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), *os.get_exec_path()])
    python = PROGRAMS / "python"
    os.execv(python, (python, *arguments))


def _lint() -> None:
    """Check the lock file, and then run every linter, also after one has failed."""
    check_lock_file()
    folders = ("kernels", "libllama", "tests/native")
    files = [path for folder in folders for path in (CHECKOUT / folder).rglob("*")]
    cpp_files = sorted(path for path in files if path.suffix in CPP_SUFFIXES)
    checks = {
        "ruff check": [".", "dev"],
        "ruff format": ["--check", ".", "dev"],
        "mypy": [],
        "lint-imports": [],
        "clang-format": ["--dry-run", "-Werror", *cpp_files],
    }
    failed = []
    for name, arguments in checks.items():
        log(name)
        program, *subcommand = name.split()
        command = [PROGRAMS / program, *subcommand, *arguments]
        if subprocess.call(command, cwd=CHECKOUT, stdin=subprocess.DEVNULL):
            failed.append(name)
    if failed:
        raise SetupError(f"These checks failed: {', '.join(failed)}.")
