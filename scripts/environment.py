"""Keep .venv in step with the checkout, and do nothing when it already is."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from scripts.host import CHECKOUT, create_venv, locked, run, say
from scripts.llama_wheel import Recipe, cached_wheel, require_compiler

VENV = CHECKOUT / ".venv"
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
    # An environment holds absolute paths, so a checkout that has moved needs a new one.
    context = f"{Recipe.for_backend(backend).key} {CHECKOUT}"
    return State(
        backend=backend,
        dev_tools=dev_tools or present.dev_tools,
        dependencies=_digest([CHECKOUT / "pyproject.toml"], context),
        kernels=_digest(sorted((CHECKOUT / "kernels").rglob("*"))),
    )


def _install(present: State, wanted: State) -> None:
    require_compiler()
    wheels = []
    if present.dependencies != wanted.dependencies:
        # The wheel comes first, so that a failed build leaves a working environment alone.
        wheels.append(cached_wheel(Recipe.for_backend(wanted.backend)))
        say(f"Creating {VENV} for the {wanted.backend} back end.")
        create_venv(VENV)
        _write_state(State(wanted.backend, wanted.dev_tools))
    else:
        _write_state(State(present.backend, present.dev_tools, present.dependencies))
    say("Installing Paceline and compiling its kernels.")
    run(
        *(PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
        *(*wheels, "--editable", ".[dev]" if wanted.dev_tools else "."),
        failure="Paceline could not be installed; fix the error above and run this again.",
    )
    _write_state(wanted)


def _digest(paths: list[Path], context: str = "") -> str:
    files = [(str(path), path.read_bytes()) for path in paths if path.is_file()]
    return hashlib.sha256(repr((context, files)).encode()).hexdigest()


def _read_state() -> State:
    try:
        state = State(**json.loads((VENV / "dev-state.json").read_text()))
    except (OSError, ValueError, TypeError):
        return State()
    # The link dangles once the system's Python has been replaced.
    return state if (PROGRAMS / "python").exists() else State(state.backend, state.dev_tools)


def _write_state(state: State) -> None:
    (VENV / "dev-state.json").write_text(json.dumps(asdict(state), indent=2))
