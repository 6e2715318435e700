"""SmolVLM-256M-Instruct as GGUF files for the tests, converted by the pinned llama.cpp.

Unlike the other scripts, this one runs inside .venv, where the converter finds torch.
"""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from scripts.host import build_once, log, run
from scripts.llama_source import LLAMA_VERSION, llama_source

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODEL, PROJECTOR = "SmolVLM-256M-Instruct-Q8_0.gguf", "mmproj-SmolVLM-256M-Instruct-F16.gguf"
CONVERTER_FLAGS = {MODEL: ["--outtype=q8_0"], PROJECTOR: ["--outtype=f16", "--mmproj"]}


def converted_smolvlm() -> tuple[Path, Path]:
    """Return the text model and its projector, which are converted on first use."""
    folder = build_once(f"smolvlm/{LLAMA_VERSION}", _convert)
    return folder / MODEL, folder / PROJECTOR


def _convert(scratch: Path) -> Path:
    log(f"Converting {REPOSITORY}, once on this machine.")
    checkpoint, converted = scratch / "checkpoint", scratch / "gguf"
    # The repository also holds ONNX exports, several times the size of the weights.
    patterns = ["*.json", "*.txt", "*.safetensors"]
    snapshot_download(REPOSITORY, local_dir=checkpoint, allow_patterns=patterns)
    converted.mkdir()
    for name, flags in CONVERTER_FLAGS.items():
        run(
            *(sys.executable, llama_source() / "convert_hf_to_gguf.py", checkpoint, *flags),
            *("--outfile", converted / name, "--model-name", REPOSITORY.partition("/")[2]),
            failure=f"llama.cpp's converter could not write {name}.",
        )
    return converted
