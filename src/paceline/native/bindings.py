"""Loading libllama with its Python bindings, once it is certain that this CPU can run it.

They are in paceline_libs, the compiled package that is installed with Paceline.
"""

import ctypes
import importlib
import sys
from pathlib import Path
from typing import Any

import paceline_libs

from paceline.errors import PacelineError

LLAMA_CPP_PYTHON: str = paceline_libs.LLAMA_CPP_PYTHON
"""The release of llama-cpp-python that the bindings and the source of llama.cpp are from."""

_FOLDER = Path(paceline_libs.__file__).parent / "lib"
LIBLLAMA_PATH = _FOLDER / "libllama.so"
"""One library that holds libllama, libmtmd, ggml and its back ends."""
KERNELS_PATH = _FOLDER / f"libpaceline_kernels.{'dylib' if sys.platform == 'darwin' else 'so'}"


def require_instruction_set(name: str) -> None:
    """Raise unless the CPU has an instruction set. The kernels can tell on any CPU."""
    find_variant = ctypes.CDLL(str(KERNELS_PATH)).paceline_variant
    find_variant.restype = ctypes.c_void_p
    if not find_variant(name.encode()):
        raise PacelineError(
            f"This build of Paceline needs a CPU with {name.upper()}, which this one lacks; "
            "install Paceline from source on this machine, to compile it for this CPU."
        )


def _load() -> Any:
    require_instruction_set(paceline_libs.REQUIRED_INSTRUCTION_SET)
    try:
        return importlib.import_module("paceline_libs.llama_cpp")
    except RuntimeError as error:
        raise PacelineError(
            f"libllama cannot be loaded ({error.__context__}); a build for a GPU needs that GPU's "
            "driver and run-time libraries."
        ) from None


llama = _load()
