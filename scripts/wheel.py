"""`./dev wheel`: build a self-contained wheel for every CPU of this machine's architecture."""

import shutil
import sys
import tempfile
from pathlib import Path

from scripts.backends import is_apple_silicon
from scripts.build import Recipe, build_libs
from scripts.host import CHECKOUT, log, run_uv

# These come with the GPU's driver or toolkit, and must match it.
_GPU_LIBRARIES = ("libcuda.so.*", "libcudart.so.*", "libcublas*", "libnccl.so.*", "libvulkan.so.*")


def build_wheel(backend: str | None, dist: Path = CHECKOUT / "dist") -> Path:
    """Build the wheel, and put it in `dist` in place of any earlier one."""
    usual = "metal" if is_apple_silicon() else "cpu"
    backend = backend or usual
    libs = build_libs(Recipe.for_backend(backend, is_native=False), "all")
    settings = [f"cmake.define.PACELINE_PREBUILT={libs}"]
    if backend != usual:
        settings.append(f"wheel.build-tag=1{backend}")  # which tells the files of a release apart
    with tempfile.TemporaryDirectory() as scratch:
        run_uv(
            *("build", "--wheel", "--python", sys.executable, "--out-dir", scratch),
            *(f"--config-setting={each}" for each in settings),
            failure="The wheel could not be built; the reason is above.",
        )
        [wheel] = Path(scratch).glob("*.whl")
        if sys.platform == "linux":
            wheel = _repair(wheel)
        dist.mkdir(exist_ok=True)
        for earlier in dist.glob("paceline-*.whl"):
            earlier.unlink()
        result = Path(shutil.move(wheel, dist))
    log(f"Built {result}, with the {backend} back end.")
    return result


def _repair(wheel: Path) -> Path:
    """Add OpenMP's library to a wheel, and give it the oldest manylinux tag that it can have."""
    folder = wheel.parent / "repaired"
    run_uv(
        *("tool", "run", "--python", sys.executable, "--with", "patchelf", "auditwheel"),
        *("repair", wheel, "--wheel-dir", folder),
        *(f"--exclude={pattern}" for pattern in _GPU_LIBRARIES),
        failure="auditwheel could not repair the wheel; the reason is above.",
    )
    return next(folder.glob("*.whl"))
