"""`./dev check-gpu`: build for a GPU, run its tests and benchmarks, and use no network.

All that it needs beside Python, pip, a compiler, CMake, Ninja and the GPU's toolkit is packed in
build/offline, which can be carried to another machine with the checkout.
"""

import argparse
import os
import shutil
import sys
import tarfile
from pathlib import Path

from scripts.build import Recipe, build_libs
from scripts.host import CHECKOUT, SetupError, build_once, cache_folder, digest, log, run, unpack
from scripts.llama_source import SDIST_FOLDER, llama_source
from scripts.lock_file import LOCK_FILE, runtime_requirements

PACK = CHECKOUT / "build/offline"
_SOURCE = "llama-source.tar.xz"
_TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout")
_STAGES = {
    "doctor": ("paceline", "doctor"),
    "tests": ("pytest", "tests/gpu"),
    "race": ("benchmarks.shapes",),
    "threads": ("benchmarks.threads",),
}


def check_gpu(backend: str | None, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev [--backend NAME] check-gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(_STAGES))
    parser.add_argument(
        "--pack",
        nargs="?",
        const="{}.{}".format(*sys.version_info),
        metavar="PYTHON_VERSION",
        help=f"only fill {PACK.relative_to(CHECKOUT)}, for this Python or another such as 3.12",
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(_STAGES):
        parser.error(f"there is no stage {min(unknown)}")
    if options.pack:
        return _pack(options.pack)
    if not (PACK / _SOURCE).exists():
        raise SetupError(f"{PACK} is missing; run `./dev check-gpu --pack` with a network first.")
    return _run_stages(backend or "cuda", options.stages or list(_STAGES))


def _pack(python_version: str) -> None:
    shutil.rmtree(PACK, ignore_errors=True)
    run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary", ":all:"),
        *("--python-version", python_version, "--constraint", LOCK_FILE, "--dest", PACK),
        *(*runtime_requirements(), *_TEST_TOOLS),
        failure="The packages could not be downloaded; the reason is above.",
    )
    llama_source()
    with tarfile.open(partial := PACK / "partial", "w:xz") as archive:
        archive.add(cache_folder() / SDIST_FOLDER, "source")
    partial.rename(PACK / _SOURCE)
    log(f"{PACK} holds {sum(path.stat().st_size for path in PACK.iterdir()) >> 20} MiB.")


def _run_stages(backend: str, stages: list[str]) -> None:
    """Build, and run each stage, also after one has failed. Interrupted builds resume."""
    if missing := [tool for tool in ("cmake", "ninja") if not shutil.which(tool)]:
        raise SetupError(f"This check needs {' and '.join(missing)} on PATH.")
    build_once(SDIST_FOLDER, _unpack_source)
    wheels = sorted(path.name for path in PACK.glob("*.whl"))
    packages = build_once(f"offline-packages/{digest((wheels, sys.version))}", _install_packages)
    libs = build_libs(Recipe.for_backend(backend), "fastest", Path(sys.executable))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [CHECKOUT / "src", libs.parent, packages])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever else this Python has installed
        "PYTEST_PLUGINS": "pytest_timeout",
        "PACELINE_TEST_GPU": "" if backend == "cpu" else "1",
    }
    failed = []
    for name in stages:
        log(f"Stage {name}, on the {backend} back end.")
        try:
            run(sys.executable, "-m", *_STAGES[name], env=variables, failure=name)
        except SetupError:
            failed.append(name)
    if failed:
        raise SetupError(f"These stages failed: {', '.join(failed)}.")


def _unpack_source(scratch: Path) -> Path:
    unpack(PACK / _SOURCE, scratch)
    return scratch / "source"


def _install_packages(scratch: Path) -> Path:
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"),
        *("--target", scratch / "packages", *PACK.glob("*.whl")),
        failure=f"The wheels in {PACK} could not be installed; pack them for this Python.",
    )
    return scratch / "packages"
