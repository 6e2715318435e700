"""SmolVLM-256M-Instruct as GGUF files, made by the pinned llama.cpp's own converter.

`python3 -m scripts.smolvlm` makes them ahead of the tests, and prints where they are.
"""

import tempfile
from pathlib import Path

from scripts.host import cache_folder, create_venv, locked, run, say
from scripts.llama_source import llama_source
from scripts.llama_wheel import Recipe

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODEL, PROJECTOR = "SmolVLM-256M-Instruct-Q8_0.gguf", "mmproj-SmolVLM-256M-Instruct-F16.gguf"

# The converter computes on the CPU. On Linux, PyPI's torch brings gigabytes of CUDA with it;
# PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu avoids that.
REQUIREMENTS = ("torch==2.13.0", "transformers==4.57.6", "sentencepiece")

# The repository also holds ONNX exports, several times the size of the weights.
DOWNLOAD = """\
import sys, huggingface_hub
huggingface_hub.snapshot_download(
    sys.argv[1], local_dir=sys.argv[2], allow_patterns=["*.json", "*.txt", "*.safetensors"]
)
"""


def converted_smolvlm() -> tuple[Path, Path]:
    """The text model and its projector, converted now unless they are cached."""
    version = Recipe.for_backend("cpu").version
    folder = cache_folder() / "smolvlm" / version
    with locked(folder.with_name(f"{version}.lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _convert(Path(scratch)).rename(folder)
    return folder / MODEL, folder / PROJECTOR


def _convert(scratch: Path) -> Path:
    """Return a folder with the two files. Torch lives only as long as `scratch`."""
    say(f"Converting {REPOSITORY}, once on this machine.")
    python, checkpoint, converted = create_venv(scratch / "venv"), scratch / "hub", scratch / "gguf"
    run(
        *(python, "-m", "pip", "install", "--quiet", "--no-compile", *REQUIREMENTS),
        failure="The packages that llama.cpp's converter needs could not be installed.",
    )
    run(
        *(python, "-c", DOWNLOAD, REPOSITORY, checkpoint),
        failure=f"{REPOSITORY} could not be downloaded.",
    )
    converted.mkdir()
    converter = llama_source() / "convert_hf_to_gguf.py"
    for name, flags in {
        MODEL: ["--outtype=q8_0"],
        PROJECTOR: ["--outtype=f16", "--mmproj"],
    }.items():
        run(
            *(python, converter, checkpoint, *flags, "--outfile", converted / name),
            *("--model-name", REPOSITORY.partition("/")[2]),
            failure=f"llama.cpp's converter could not write {name}.",
        )
    return converted


if __name__ == "__main__":
    print(*converted_smolvlm(), sep="\n")
