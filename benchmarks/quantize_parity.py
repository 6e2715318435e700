"""Check that `quantize` writes llama-quantize's files, and measure an importance matrix's gain.

    .venv/bin/python -m benchmarks.quantize_parity [REPOSITORY] [--threads N]

llama-quantize is compiled from the pinned source against the installed libllama. So the comparison
covers what each tool adds to that library: its flags, its reading of the matrix, and its metadata.
The matrix is computed on Python's reference manual, and evaluated on the model's own chat replies.
"""

import filecmp
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import build_parser
from benchmarks.divergence import kl_divergence, log_probabilities, sample_texts
from paceline import imatrix
from paceline.api.quantize import quantize
from paceline.cli.quantize import quantize as quantize_command
from paceline.hub import resolve_model
from paceline.native.bindings import LIBLLAMA_PATH
from scripts.host import build_once, digest, run
from scripts.llama_source import LLAMA_VERSION, llama_source

CHUNKS = 20
CASES = (
    "Q8_0",
    "Q4_K_M",
    "COPY",
    "Q4_0 --pure --token-embedding-type q5_0 --max-buffer-size 1",
    "Q5_1 --tensor-type attn_[qk]=q8_0 --tensor-type-file {work}/types.txt",
    "Q4_1 --prune-layers 3,7 --override-kv general.name=str:pruned --output-tensor-type f16",
    "Q3_K_M --imatrix {work}/imatrix.gguf",
    "Q3_K_M --imatrix {work}/imatrix.dat",
    "Q4_0 --imatrix {work}/imatrix.gguf --include-weights ffn_down",
    "Q4_0 --imatrix {work}/imatrix.dat --exclude-weights attn",
    "IQ2_XS --imatrix {work}/imatrix.gguf",
)
_SOURCES = (
    *("tools/quantize/main.cpp", "tools/quantize/quantize.cpp", "common/imatrix-loader.cpp"),
    *("common/common.cpp", "common/log.cpp", "common/json.cpp"),
)


def compile_llama_quantize(scratch: Path) -> Path:
    """Compile llama-quantize without optimization, since libllama does all the heavy work."""
    source = llama_source()
    program, build_info = scratch / "llama-quantize", scratch / "build-info.cpp"
    build_info.write_text(re.sub(r"@\w+@", "0", (source / "common/build-info.cpp.in").read_text()))
    run(
        *("c++", "-std=c++17", "-pthread", "-o", program, build_info, *_SOURCES),
        *("-Iinclude", "-Iggml/include", "-Icommon", "-Ivendor", "-Isrc"),
        *("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"),
        LIBLLAMA_PATH,
        cwd=source,
        failure="llama-quantize could not be built.",
    )
    return program


def write_importance_matrices(model: Path, work: Path, threads: int) -> None:
    text = work / "manual.txt"
    text.write_text("\n".join(topics.values()), encoding="utf-8")
    result = imatrix(model, text, work / "imatrix.gguf", chunks=CHUNKS, threads=threads)
    imatrix(in_file=[result.path], output=work / "imatrix.dat", output_format="dat")
    print(f"{result.tensors} tensors, {result.chunks} chunks, perplexity {result.perplexity:.4f}")


def is_identical(model: Path, case: str, work: Path, threads: int) -> bool:
    """Return whether both tools write the same bytes for one of `CASES`."""
    type_name, *flags = (word.format(work=work) for word in case.split())
    ours, theirs = work / "ours.gguf", work / "theirs.gguf"
    arguments = [*flags, str(model), str(ours), type_name, "--force", "--threads", str(threads)]
    quantize_command.main(arguments, standalone_mode=False)
    program = build_once(
        f"llama-quantize/{LLAMA_VERSION}/{digest(LIBLLAMA_PATH)}", compile_llama_quantize
    )
    command = [program, *flags, model, theirs, type_name, str(threads)]
    subprocess.run(command, check=True, capture_output=True)
    filecmp.clear_cache()
    return filecmp.cmp(ours, theirs, shallow=False)


def compare_divergence(model: Path, work: Path, threads: int) -> None:
    texts, out = sample_texts(str(model)), work / "ours.gguf"
    reference = log_probabilities(str(model), "stock", texts)
    for type_name in ("Q3_K_M", "IQ3_S"):
        for matrix in (None, work / "imatrix.gguf"):
            written = quantize(model, out, type_name, imatrix=matrix, threads=threads, force=True)
            found = log_probabilities(str(out), "stock", texts)
            mean = kl_divergence(reference, found).mean()
            print(
                f"{type_name} {'with' if matrix else 'without'} the matrix: mean KL divergence "
                f"{mean:.4f} over {len(found)} tokens, {written.size_bytes / 1e6:.1f} MB"
            )


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("repository", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=-1)
    arguments = parser.parse_args()

    model = resolve_model(f"{arguments.repository}:F16")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "types.txt").write_text("ffn_down=q6_k\nblk\\.1\\.ffn_up=f16\n")
        write_importance_matrices(model, work, arguments.threads)
        verdicts = {case: is_identical(model, case, work, arguments.threads) for case in CASES}
        for case, is_same in verdicts.items():
            print(f"{'identical' if is_same else 'DIFFERENT'}  {case.replace('{work}/', '')}")
        compare_divergence(model, work, arguments.threads)
    raise SystemExit(0 if all(verdicts.values()) else 1)


if __name__ == "__main__":
    main()
