"""Describes this installation and machine, tests them with a tiny model, and gives advice."""

import platform
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE

import paceline
from paceline.api.llm import LLM
from paceline.errors import PacelineError
from paceline.native.bindings import LLAMA_CPP_PYTHON
from paceline.native.devices import list_devices, unusable_gpu_advice
from paceline.native.host import available_memory, default_threads
from paceline.native.kernels import kernel_library
from paceline.storage import cache_folder, format_size

_LOW_BYTES = 2 << 30  # Hardly any useful model fits in less memory or disk space than this.
_WIDTH, _LAYERS, _HEADS = 64, 2, 2


@dataclass(frozen=True)
class Diagnosis:
    """What `paceline doctor` found. The field names are its `--json` keys."""

    facts: dict[str, str]
    passed: bool
    """Whether the tiny model ran, and gave one reply with and without drafts where it must."""
    advice: list[str]


def diagnose() -> Diagnosis:
    devices, library = list_devices(), kernel_library()
    backends = sorted({each.name.rstrip("0123456789") for each in devices if each.is_gpu})
    folders = {"Cache": cache_folder(), "Downloads": Path(HF_HUB_CACHE)}
    passed, outcome = _run_self_test()
    facts = {
        "Paceline": paceline.__version__,
        "llama-cpp-python": LLAMA_CPP_PYTHON,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Back end": ", ".join(backends) or "CPU",
        **{each.name: f"{each.description}, {format_size(each.total_bytes)}" for each in devices},
        "Instruction set": library.instruction_sets[0],
        "Threads": str(default_threads()),
        "Free memory": format_size(available_memory()),
        **{
            name: f"{path}, {format_size(_free_bytes(path))} free" for name, path in folders.items()
        },
        "Self-test": outcome,
    }
    return Diagnosis(facts, passed, _advise(passed))


def _advise(passed: bool) -> list[str]:
    library, advice = kernel_library(), []
    if not passed:
        advice.append("The self-test failed; please report that as a bug, with this output.")
    if library.mismatch:
        advice.append(
            f"Paceline's kernels cannot be used ({library.mismatch}); install Paceline again."
        )
    elif library.instruction_sets[0] == "portable":
        advice.append("This CPU has no fast kernels; `--kernels stock` is faster, but not exact.")
    if gpu_advice := unusable_gpu_advice():
        advice.append(gpu_advice)
    if available_memory() < _LOW_BYTES:
        advice.append("Little memory is free; close other programs, or raise a container's limit.")
    for variable, path in (("PACELINE_CACHE", cache_folder()), ("HF_HOME", Path(HF_HUB_CACHE))):
        if _free_bytes(path) < _LOW_BYTES:
            advice.append(f"The disk of {path} is nearly full; set {variable} to another folder.")
    return advice


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def _run_self_test() -> tuple[bool, str]:
    """Let a tiny model draft for itself. Return whether all was well, and what happened."""
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(path := Path(folder, "tiny.gguf"))
        try:
            with LLM(path, spec_draft_model=path, spec_adaptive=False, ctx_size=256) as llm:
                plain, drafted = (
                    llm.generate(
                        "Hello",
                        max_tokens=32,
                        seed=1,
                        ignore_eos=True,
                        logprobs=True,
                        cache_prompt=False,
                        spec_n_max=length,
                    )
                    for length in (0, 4)
                )
        except PacelineError as error:
            return False, str(error)
    if not drafted.stats.draft_accepted_tokens:
        return False, "no draft token was accepted"
    if not drafted.stats.exact:
        return True, f"speculation works, but is not exact: {drafted.stats.inexact_reason}"
    if (drafted.token_ids, drafted.logprobs) != (plain.token_ids, plain.logprobs):
        return False, "the reply changed with speculation"
    return True, "the same tokens and logprobs with and without speculation"


def write_tiny_model(path: Path) -> None:
    """Write a Llama model with random Q8_0 weights, and a token for each byte."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))

    norms, matrices = ["output_norm"], {"token_embd": len(tokens), "output": len(tokens)}
    for layer in range(_LAYERS):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            matrices[f"blk.{layer}.{name}"] = _WIDTH
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    random, q8 = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    for name, rows in matrices.items():
        weights = random.normal(0, _WIDTH**-0.5, (rows, _WIDTH)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
