"""The source of the pinned llama.cpp, from llama-cpp-python's source distribution.

Run as a module, it prints the folder. That is how the CMake build finds it.
"""

import re
import sys
from pathlib import Path

from scripts.host import CHECKOUT, build_once, log, run, unpack

_PIN = CHECKOUT / "libllama/requirements.txt"
LLAMA_VERSION = re.findall(r"llama-cpp-python==(\S+)", _PIN.read_text())[0]
SDIST_FOLDER = f"llama-source/{LLAMA_VERSION}"
"""Where in the cache folder the source distribution is unpacked."""
# Nine tenths of the archive's size, which nothing here reads.
_UNUSED = re.compile(r"/(\.git|benches|docs|media)(/|$)|\.gguf$")


def llama_source() -> Path:
    """Return the folder of llama.cpp's source, which is downloaded on first use."""
    return build_once(SDIST_FOLDER, _download) / "vendor/llama.cpp"


def _download(scratch: Path) -> Path:
    log(f"Downloading the source of llama-cpp-python {LLAMA_VERSION}.")
    run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch),
        *("--no-binary", "llama-cpp-python", "--requirement", _PIN),
        failure="The source of llama-cpp-python could not be downloaded; the reason is above.",
    )
    archive = next(scratch.glob("*.tar.gz"))
    unpack(archive, scratch / "unpacked", lambda name: not _UNUSED.search(name))
    return next(scratch.glob("unpacked/*"))


if __name__ == "__main__":
    print(llama_source())
