"""ggml's back ends: the CMake arguments for each, and the best one for this machine."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.host import log

BACKEND_ARGUMENTS = {
    "cpu": "-DGGML_METAL=OFF",  # which is on by default on a Mac
    "cuda": "-DGGML_CUDA=ON",
    "vulkan": "-DGGML_VULKAN=ON",
    "metal": "-DGGML_METAL=ON",
}
_INCLUDE_FOLDERS = ("/usr/include", "/usr/local/include")
_VULKAN_HEADERS = ("vulkan/vulkan.hpp", "spirv/unified1/spirv.hpp")


def choose_backend() -> str:
    """Return the best back end that this machine can build and run, and say why."""
    backend, reason = _find_best()
    log(f"Choosing the {backend} back end, since {reason}.")
    if backend != "cpu":
        log("Replies from a GPU are not exact; `./dev setup --backend cpu` builds for the CPU.")
    return backend


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _find_best() -> tuple[str, str]:
    if is_apple_silicon():
        return "metal", "this is a Mac with Apple silicon"
    has_nvidia = "GPU " in _output("nvidia-smi", "--list-gpus")
    if has_nvidia and shutil.which("nvcc"):
        return "cuda", "this machine has an NVIDIA GPU and nvcc"
    # An integrated GPU shares the CPU's memory, whose bandwidth limits decoding on both.
    has_discrete = "DISCRETE_GPU" in _output("vulkaninfo", "--summary")
    if has_discrete and _can_build_vulkan():
        return "vulkan", "this machine has a discrete GPU and Vulkan's build tools"
    if has_nvidia or has_discrete:
        return "cpu", "the GPU's build tools are missing (docs/install.md lists them)"
    return "cpu", "no discrete GPU was found"


def _can_build_vulkan() -> bool:
    sdk = os.environ.get("VULKAN_SDK")
    folders = [*_INCLUDE_FOLDERS, *([f"{sdk}/include"] if sdk else [])]
    return bool(shutil.which("glslc")) and all(
        any(Path(folder, header).exists() for folder in folders) for header in _VULKAN_HEADERS
    )


def _output(*command: str) -> str:
    """Return what a program prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
