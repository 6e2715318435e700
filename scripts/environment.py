"""Keep .venv up to date with the checkout, and start no program when it already is."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from scripts.backends import choose_backend
from scripts.build import BuildError, Recipe, build_libs, replace_folder, require_compiler
from scripts.host import (
    CHECKOUT,
    create_venv,
    digest,
    is_missing_or_empty,
    locked,
    log,
    run,
    run_uv,
)
from scripts.lock_file import LOCK_FILE, PYPROJECT, pinned_version
from scripts.prefetch import prefetching

_STATE_FILE = "dev-state.json"
_FAILURE = "Paceline could not be installed; fix the error above and run this again."


def choose_venv(checkout: Path) -> Path:
    """Return `.venv`, or `build/venv` if `.venv` exists and `./dev` did not create it."""
    usual = checkout / ".venv"
    is_ours = is_missing_or_empty(usual) or (usual / _STATE_FILE).exists()
    return usual if is_ours else checkout / "build/venv"


VENV = choose_venv(CHECKOUT)


@dataclass(frozen=True)
class State:
    """What .venv was last set up for. The digests stay empty until an installation succeeds."""

    backend: str = ""
    dev_tools: bool = False
    dependencies: str = ""
    """A digest of pyproject.toml, the lock file and the checkout's location."""
    kernels: str = ""
    """A digest of the kernels' source, their instruction sets and the recipe of libllama."""


def set_up(backend: str | None, *, dev_tools: bool = False, command: Sequence[str] = ()) -> State:
    """Bring .venv up to date. It keeps its dev tools, and its back end unless one is given.

    If there is anything to compile, the model that `command` names is downloaded meanwhile.
    """
    current = _read_state()
    if current.backend and current == _wanted_state(current, backend, dev_tools):
        return current
    with locked(CHECKOUT / "build/dev.lock"):
        current = _read_state()  # The previous holder of the lock may have done the work.
        wanted = _wanted_state(current, backend, dev_tools)
        try:
            if current != wanted:
                _install(current, wanted, command)
        except BuildError:
            if backend or current.backend or wanted.backend == "cpu":
                raise
            log(f"The {wanted.backend} back end cannot be built here, so the cpu one is used.")
            wanted = _wanted_state(current, "cpu", dev_tools)
            _install(current, wanted, command)
        return wanted


def _wanted_state(current: State, backend: str | None, dev_tools: bool) -> State:
    backend = backend or current.backend or choose_backend()
    dev_tools = dev_tools or current.dev_tools
    sources = sorted(path for path in (CHECKOUT / "kernels").rglob("*") if path.is_file())
    return State(
        backend=backend,
        dev_tools=dev_tools,
        dependencies=digest([CHECKOUT, PYPROJECT.read_bytes(), LOCK_FILE.read_bytes()]),
        kernels=digest([Recipe.for_backend(backend), dev_tools, *map(Path.read_bytes, sources)]),
    )


def _install(current: State, wanted: State, command: Sequence[str]) -> None:
    """Update .venv in place, so that packages which the user added stay."""
    require_compiler()
    log(f"Setting up {VENV} for the {wanted.backend} back end.")
    _write_state(current)  # This marks the folder as ours.
    python = create_venv(VENV)
    if len(libraries := sorted(VENV.glob("lib/python*"))) > 1:
        names = " and ".join(library.name for library in libraries)
        log(f"{VENV} has packages for {names}; reinstall any that you added for an older one.")
    install = ("pip", "install", "--python", python, "--constraints", LOCK_FILE.name)
    dependencies = ("--requirements", PYPROJECT.name)
    run_uv(*install, *dependencies, "--compile-bytecode", failure=_FAILURE)

    prebuilt = VENV / "share/paceline_libs"  # CMakeLists.txt looks here in an editable install
    built = None
    if current.kernels != wanted.kernels:
        with prefetching(python, command):
            kernels = "supported" if wanted.dev_tools else "fastest"
            built = build_libs(Recipe.for_backend(wanted.backend), kernels)
    # Only now, so that a failed build leaves a working environment as it is.
    _write_state(State(wanted.backend, wanted.dev_tools))
    if built:
        replace_folder(prebuilt, built)
    run_uv(
        *(*install, "--editable", ".", "--reinstall-package", "paceline", "--compile-bytecode"),
        *("--config-setting", f"cmake.define.PACELINE_PREBUILT={prebuilt}"),
        failure=_FAILURE,
    )
    if wanted.dev_tools:
        log("Installing the development tools.")
        # pip installs torch, so that pip's configuration can choose a build without CUDA.
        torch = f"torch=={pinned_version('torch')}"
        pip = (python, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile")
        run(*pip, torch, failure=_FAILURE)
        # These packages are not byte-compiled, because the tests import little of them.
        run_uv(*install, *dependencies, "--extra", "dev", failure=_FAILURE)
    _write_state(wanted)


def _read_state() -> State:
    try:
        state = State(**json.loads((VENV / _STATE_FILE).read_text()))
    except (OSError, ValueError, TypeError):
        return State()
    # The link dangles once the Python that it points to has been uninstalled.
    return state if (VENV / "bin/python").exists() else State(state.backend, state.dev_tools)


def _write_state(state: State) -> None:
    VENV.mkdir(parents=True, exist_ok=True)
    (VENV / _STATE_FILE).write_text(json.dumps(asdict(state), indent=2))
