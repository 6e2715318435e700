"""Keep .venv in step with the checkout, and do nothing when it already is."""

import hashlib
import json
import os
import re
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from scripts.host import CHECKOUT, create_venv, locked, run, say
from scripts.llama_wheel import Recipe, cached_wheel, require_compiler

_STATE_FILE = "dev-state.json"
# The two ways in which pip begins a script with the path of its Python.
_LAUNCHER = re.compile(
    rb"#!(/bin/sh\n'''exec' .*/bin/python.*\n' '''|/.*/\.?venv/bin/python[\d.]*)\n"
)


def choose_venv(checkout: Path) -> Path:
    """`.venv`, unless something else has made that, which is then left alone."""
    usual = checkout / ".venv"
    is_free = not os.path.lexists(usual) or (usual.is_dir() and not any(usual.iterdir()))
    return usual if is_free or (usual / _STATE_FILE).exists() else checkout / "build/venv"


VENV = choose_venv(CHECKOUT)
PROGRAMS = VENV / "bin"


@dataclass(frozen=True)
class State:
    """What .venv holds. The last two are digests, which stay empty until pip has succeeded."""

    backend: str = "cpu"
    dev_tools: bool = False
    dependencies: str = ""
    kernels: str = ""


def set_up(backend: str | None, *, dev_tools: bool = False) -> State:
    """Bring .venv up to date. It keeps its back end unless one is named, and its dev tools."""
    present = _read_state()
    if present == _wanted_state(present, backend, dev_tools):
        return present
    with locked(CHECKOUT / "build/dev.lock"):
        present = _read_state()  # Whoever held the lock may have done the work.
        wanted = _wanted_state(present, backend, dev_tools)
        if present != wanted:
            _install(present, wanted)
        return wanted


def _wanted_state(present: State, backend: str | None, dev_tools: bool) -> State:
    backend = backend or present.backend
    # An environment holds absolute paths, so a checkout that has moved must update it.
    context = f"{Recipe.for_backend(backend).key} {CHECKOUT}"
    return State(
        backend=backend,
        dev_tools=dev_tools or present.dev_tools,
        dependencies=_digest([CHECKOUT / "pyproject.toml"], context),
        kernels=_digest(sorted((CHECKOUT / "kernels").rglob("*"))),
    )


def _install(present: State, wanted: State) -> None:
    """Update the environment in place, so that packages which the user added stay."""
    require_compiler()
    if present.dependencies != wanted.dependencies:
        # The wheel comes first, so that a failed build leaves a working environment alone.
        wheel = cached_wheel(Recipe.for_backend(wanted.backend))
        say(f"Setting up {VENV} for the {wanted.backend} back end.")
        _write_state(State(wanted.backend, wanted.dev_tools))  # it also marks the folder as ours
        create_venv(VENV)
        _update_launchers()
        if len(libraries := sorted(VENV.glob("lib/python*"))) > 1:
            names = " and ".join(each.name for each in libraries)
            say(f"{VENV} has packages for {names}; reinstall any that you added for an older one.")
        # Every back end's wheel has the same version, so pip would keep the one that it has.
        _pip_install("--force-reinstall", "--no-deps", wheel)
    else:
        _write_state(State(present.backend, present.dev_tools, present.dependencies))
    say("Installing Paceline and compiling its kernels.")
    _pip_install("--editable", ".[dev]" if wanted.dev_tools else ".")
    _write_state(wanted)


def _pip_install(*arguments: str | Path) -> None:
    run(
        *(PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
        *arguments,
        failure="Paceline could not be installed; fix the error above and run this again.",
    )


def _update_launchers() -> None:
    """Point the packages' scripts at this environment's Python, in case the checkout has moved."""
    python = os.fsencode(shlex.quote(str(PROGRAMS / "python")))
    start = b"#!/bin/sh\n'''exec' " + python + b" \"$0\" \"$@\"\n' '''\n"
    for script in PROGRAMS.iterdir():
        if script.is_file() and not script.is_symlink():
            content = script.read_bytes()
            if (old := _LAUNCHER.match(content)) and os.fsencode(PROGRAMS) not in old[0]:
                script.write_bytes(start + content[old.end() :])


def _digest(paths: list[Path], context: str = "") -> str:
    files = [(str(path), path.read_bytes()) for path in paths if path.is_file()]
    return hashlib.sha256(repr((context, files)).encode()).hexdigest()


def _read_state() -> State:
    try:
        state = State(**json.loads((VENV / _STATE_FILE).read_text()))
    except (OSError, ValueError, TypeError):
        return State()
    # The link dangles once the system's Python has been replaced.
    return state if (PROGRAMS / "python").exists() else State(state.backend, state.dev_tools)


def _write_state(state: State) -> None:
    VENV.mkdir(parents=True, exist_ok=True)
    (VENV / _STATE_FILE).write_text(json.dumps(asdict(state), indent=2))
