"""The command line of `./dev`."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from scripts.check_install import check_install
from scripts.check_kernels import check_kernels
from scripts.environment import PROGRAMS, VENV, set_up
from scripts.host import CHECKOUT, SetupError, say
from scripts.llama_wheel import BACKEND_ARGUMENTS
from scripts.simde import simde_variables

COMMANDS = """\
commands:
  run MODEL [PROMPT]   `paceline run`; every other paceline command works likewise
  test [ARGUMENTS]     run pytest
  lint                 run ruff, mypy, import-linter and clang-format
  race --prompts FILE  benchmark against llama-server, which it builds
  setup                only bring .venv up to date
  check-kernels        run the kernels under the sanitizers, and on an emulated Arm
  check-install        build a wheel from git, install it, and run a real model on it
"""
TWO_WORKERS = ("-n", "2", "--dist", "loadfile")
KERNEL_SUFFIXES = {".c", ".cpp", ".h", ".hpp"}


def main(arguments: list[str]) -> None:
    backend, command = parse(arguments)
    try:
        _dispatch(backend, command)
    except (SetupError, OSError) as error:
        say(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def parse(arguments: list[str]) -> tuple[str | None, list[str]]:
    """The back end, if one is named, and the command with its arguments untouched."""
    parser = argparse.ArgumentParser(
        prog="./dev",
        usage="%(prog)s [--backend NAME] COMMAND ...",
        description="Run, test or check Paceline from this checkout, setting up .venv first.",
        epilog=COMMANDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--backend", choices=BACKEND_ARGUMENTS, help="cpu at first; .venv remembers the choice"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    match command := options.command:
        case []:
            parser.exit(2, parser.format_help())
        case ["setup" | "lint" | "check-kernels" | "check-install" as name, *rest]:
            if parser.parse_args(rest, options).command:
                parser.error(f"{name} takes no arguments")
            command = [name]
    return options.backend, command


def _dispatch(backend: str | None, command: list[str]) -> None:
    match command:
        case ["setup"]:
            say(f"{VENV} is ready, with the {set_up(backend).backend} back end.")
        case ["test", *arguments]:
            set_up(backend, dev_tools=True)
            os.environ.update(simde_variables())
            os.chdir(CHECKOUT)
            _become(PROGRAMS / "pytest", *TWO_WORKERS, *arguments)
        case ["race", *arguments]:
            set_up(backend, dev_tools=True)
            os.environ["PYTHONPATH"] = str(CHECKOUT)
            _become("-m", "benchmarks.race", *arguments)
        case ["lint"]:
            set_up(backend, dev_tools=True)
            _lint()
        case ["check-kernels"]:
            set_up(backend, dev_tools=True)
            check_kernels()
        case ["check-install"]:
            check_install()
        case _:
            set_up(backend)
            _become(PROGRAMS / "paceline", *command)


def _become(*arguments: str | Path) -> NoReturn:
    """Replace this process with Python, which so gets its streams, signals and exit status."""
    os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), *os.get_exec_path()])
    # Left to itself, pip's launcher would pass the checkout's path through a shell.
    python = PROGRAMS / "python"
    os.execv(python, (python, *arguments))


def _lint() -> None:
    """Run every check, also after one has failed."""
    sources = [*(CHECKOUT / "kernels").rglob("*"), *(CHECKOUT / "tests/native").rglob("*")]
    kernels = [path for path in sources if path.suffix in KERNEL_SUFFIXES]
    checks = {
        "ruff check": [".", "dev"],
        "ruff format": ["--check", ".", "dev"],
        "mypy": [],
        "lint-imports": [],
        "clang-format": ["--dry-run", "-Werror", *map(str, sorted(kernels))],
    }
    failed = []
    for name, arguments in checks.items():
        say(name)
        program, *subcommand = name.split()
        command = [str(PROGRAMS / program), *subcommand, *arguments]
        if subprocess.call(command, cwd=CHECKOUT, stdin=subprocess.DEVNULL):
            failed.append(name)
    if failed:
        raise SetupError(f"These checks failed: {', '.join(failed)}.")
