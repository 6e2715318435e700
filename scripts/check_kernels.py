"""Run the kernels on odd shapes under the sanitizers, and for Arm under an emulator.

Every run has to print the same digests as the portable kernels do on this machine.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from scripts.environment import PROGRAMS
from scripts.host import CHECKOUT, SetupError, cache_folder, locked, run, say

SOURCE = CHECKOUT / "tests/native/exercise"
NATIVE_SETS = ("portable", "avx2", "avx-vnni", "avx512", "avx512-vnni", "neon")
UNAVAILABLE = 77  # the program's status if the CPU lacks the instruction set
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# Inlined and optimised, the instrumented tiles would take ten times as long to compile.
SANITIZED = (
    "-DCMAKE_CXX_FLAGS=-Dalways_inline=unused -fsanitize=address,undefined "
    "-fno-sanitize-recover=all",
)
FOR_ARM = (
    *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
    *(f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}", "-DCMAKE_BUILD_TYPE=Release"),
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
)


def check_kernels() -> None:
    sanitized = _built(SANITIZED)
    runs = {f"{name} under the sanitizers": (sanitized, name) for name in NATIVE_SETS}
    if platform.machine() not in ("aarch64", "arm64"):
        if not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)):
            raise SetupError("The Arm kernels need Debian's g++-aarch64-linux-gnu and qemu-user.")
        arm = (ARM_EMULATOR, "-cpu", "neoverse-n1", _built(FOR_ARM))
        runs |= {f"{name} on an emulated Arm": (*arm, name) for name in ("portable", "neon")}
    expected = None
    for name, command in runs.items():
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if result.returncode == UNAVAILABLE and expected and command[0] == sanitized:
            continue
        digests = result.stdout.splitlines()
        if result.returncode or not digests:
            raise SetupError(f"The kernels failed: {name}.")
        expected = expected or digests
        if wrong := [ours for ours, right in zip(digests, expected, strict=True) if ours != right]:
            raise SetupError(f"{len(wrong)} results differ with {name}, such as {wrong[0]}.")
        say(f"{name}: {len(digests)} results agree.")


def _built(arguments: tuple[str, ...]) -> Path:
    """Once for each state of the source, since it takes minutes."""
    sources = sorted([*(CHECKOUT / "kernels").rglob("*"), *SOURCE.iterdir()])
    recipe = repr((arguments, [path.read_bytes() for path in sources if path.is_file()]))
    program = cache_folder() / "exercise" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    with (
        locked(program.with_suffix(".lock")),
        tempfile.TemporaryDirectory(dir=program.parent) as build,
    ):
        if not program.exists():
            say(f"Compiling the kernels with {' '.join(arguments)}.")
            cmake, failure = PROGRAMS / "cmake", "The kernels could not be compiled."
            run(cmake, "-S", SOURCE, "-B", build, *arguments, failure=failure)
            run(cmake, "--build", build, f"-j{os.cpu_count()}", failure=failure)
            Path(build, "exercise").rename(program)
    return program
