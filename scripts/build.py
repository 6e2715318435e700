"""Compile paceline_libs with CMake. libllama is compiled once, and shared between checkouts."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from scripts.backends import BACKEND_ARGUMENTS
from scripts.host import (
    CHECKOUT,
    SetupError,
    build_once,
    cache_folder,
    create_venv,
    digest,
    locked,
    log,
    run,
    run_uv,
)
from scripts.llama_source import LLAMA_VERSION
from scripts.lock_file import LOCK_FILE

Kernels = Literal["fastest", "supported", "all"]
"""Which instruction sets of our kernels to compile: see PACELINE_KERNELS in CMakeLists.txt."""


class BuildError(SetupError):
    """CMake or the compiler failed."""


@dataclass(frozen=True)
class Recipe:
    """The inputs that determine a build of libllama, and so its key in the cache.

    Python's version is not one of them, because the bindings use ctypes.
    """

    build_files: str
    """A digest of the CMake files and of the pin of llama.cpp."""
    platform: str
    cpu_flags: str
    cmake_arguments: tuple[str, ...]

    @classmethod
    def for_backend(cls, backend: str, *, is_native: bool = True) -> Self:
        """The recipe for this CPU or, unless `is_native`, for every CPU of its architecture."""
        files = [CHECKOUT / "CMakeLists.txt", *sorted((CHECKOUT / "libllama").iterdir())]
        return cls(
            build_files=digest([path.read_bytes() for path in files]),
            platform=" ".join([sysconfig.get_platform(), *platform.libc_ver()]),
            cpu_flags=cpu_flags() if is_native else "",
            cmake_arguments=(
                f"-DGGML_NATIVE={'ON' if is_native else 'OFF'}",
                BACKEND_ARGUMENTS[backend],
                *shlex.split(os.environ.get("CMAKE_ARGS", "")),
            ),
        )

    @property
    def key(self) -> str:
        return f"{LLAMA_VERSION}-{digest(self)}"


def build_libs(recipe: Recipe, kernels: Kernels, python: Path | None = None) -> Path:
    """Compile what is out of date, and return the folder of the package paceline_libs.

    `python` must have pip, with CMake and Ninja beside it or on PATH. By default they are fetched.
    """
    require_compiler()
    # CMake refuses a build folder whose source has moved.
    folder = CHECKOUT / "build" / f"cmake-{digest((recipe, CHECKOUT, cache_folder()))}"
    with locked(folder.with_suffix(".lock")):
        return _build_in(folder, recipe, kernels, python or _build_tools() / "bin/python")


def _build_in(folder: Path, recipe: Recipe, kernels: Kernels, python: Path) -> Path:
    variables = {
        "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()]),
        "NINJA_STATUS": "dev: [%f of %t] ",
        "CCACHE_BASEDIR": str(CHECKOUT),  # ggml uses ccache, if it is installed
    }

    def cmake(*arguments: str | Path) -> None:
        failure = (
            f"The build with {shlex.join(recipe.cmake_arguments)} failed; the reason is above. "
            "docs/install.md lists what each back end needs, and `./dev setup --backend cpu` "
            "needs only a compiler."
        )
        try:
            run("cmake", *arguments, env=variables, failure=failure)
        except SetupError:
            raise BuildError(failure) from None

    def compile_libllama(scratch: Path) -> Path:
        log(f"Compiling llama.cpp, once for all checkouts. It is kept in {scratch.parent}.")
        cmake("--build", folder)  # together with the kernels, whose largest file keeps a core busy
        cmake("--install", folder, "--strip", "--component", "libllama", "--prefix", scratch)
        return scratch / "paceline_libs"

    cmake(
        *("-S", CHECKOUT, "-B", folder, "-G", "Ninja", "--log-level=ERROR"),
        *("-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_INSTALL_MESSAGE=NEVER"),
        *(f"-DPython_EXECUTABLE={python}", f"-DPACELINE_KERNELS={kernels}"),
        *recipe.cmake_arguments,
    )
    libllama = build_once(f"libllama/{recipe.key}", compile_libllama)
    cmake("--build", folder, "--target", "paceline_kernels")
    package = folder / "package/paceline_libs"
    replace_folder(package, libllama)
    cmake("--install", folder, "--component", "kernels", "--prefix", package.parent)
    return package


def replace_folder(target: Path, source: Path) -> None:
    """Make `target` a copy of `source`. Running programs keep the files that they have loaded."""
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


def require_compiler() -> None:
    names = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
    if not any(map(shutil.which, names)):
        raise SetupError(
            f"No C++ compiler was found (tried {', '.join(names)}); install one, with "
            "`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`."
        )


def _build_tools() -> Path:
    """Return a virtual environment with pip, CMake and Ninja, which is created on first use."""

    def create(scratch: Path) -> Path:
        run_uv(
            *("pip", "install", "--python", create_venv(scratch / "venv"), "cmake", "ninja"),
            *("--constraints", LOCK_FILE.name),
            failure="CMake and Ninja could not be downloaded; the reason is above.",
        )
        return scratch / "venv"

    # The environment links to this Python, so each Python has its own.
    return build_once(f"build-tools/{digest((sys.base_prefix, sys.version))}", create)


def cpu_flags() -> str:
    """Describe this CPU's features. A native build is compiled for them, and may crash without."""
    if sys.platform == "darwin":
        return subprocess.check_output(
            ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
        )
    with Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if flags := re.match(r"(?:flags|Features|features|isa)\s*:(.*)", line):
                return " ".join(sorted(flags[1].split()))
    return platform.processor()
