"""Writing an unquantized GGUF file, a slab of one tensor at a time."""

from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from paceline.models.convert.config import Config, SamplingDefaults
from paceline.models.convert.tensors import Tensor
from paceline.models.convert.vocabulary import Vocabulary
from paceline.models.progress import byte_progress
from paceline.models.storage import require_space

FLOAT_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
}
_F32 = gguf.GGMLQuantizationType.F32


def write_gguf(
    path: Path,
    name: str,
    config: Config,
    vocabulary: Vocabulary,
    sampling: SamplingDefaults,
    tensors: list[Tensor],
    float_type: str,
    *,
    progress: bool,
) -> None:
    """Write matrices as `float_type`, and vectors as the F32 that libllama expects."""
    writer = gguf.GGUFWriter(path, config.architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(name)
    writer.add_file_type(FLOAT_TYPES[float_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sampling(writer, sampling)
    _add_dimensions(writer, config)
    _add_rope(writer, config)
    vocabulary.write_to(writer)

    matrix_type = gguf.GGMLQuantizationType[float_type]
    types = [matrix_type if len(tensor.shape) > 1 else _F32 for tensor in tensors]
    total = 0
    for tensor, kind in zip(tensors, types, strict=True):
        size = tensor.size * gguf.GGML_QUANT_SIZES[kind][1]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
        total += size
    divisors = _llama3_rope_divisors(config) if config.rope.rope_type == "llama3" else None
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)

    require_space(path.parent, total, f"convert {name}")
    _write_header(writer)
    # The library's writer takes only whole tensors, and loses the cause of a failed write.
    with path.open("ab") as file, byte_progress(f"Converting {name}", total, shown=progress) as at:
        _align(file)
        start = file.tell()
        for tensor, kind in zip(tensors, types, strict=True):
            for slab in tensor.slabs():
                file.write(gguf.quantize(slab, kind).data)
                at(min(total, file.tell() - start))
            _align(file)
        if divisors is not None:
            file.write(divisors.data)
            _align(file)


def _write_header(writer: gguf.GGUFWriter) -> None:
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _add_sampling(writer: gguf.GGUFWriter, sampling: SamplingDefaults) -> None:
    for key, value in sampling.model_dump(exclude_none=True).items():
        add = writer.add_int32 if isinstance(value, int) else writer.add_float32
        add(f"general.sampling.{key}", value)


def _add_dimensions(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_rope(writer: gguf.GGUFWriter, config: Config) -> None:
    rope = config.rope
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(rope.rope_theta)
    if rope.rope_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.rope_type))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.rope_type != "yarn":
        return
    writer.add_rope_scaling_orig_ctx_len(config.unscaled_context)
    for add, value in (
        (writer.add_rope_scaling_yarn_attn_factor, rope.attention_factor),
        (writer.add_rope_scaling_yarn_ext_factor, rope.extrapolation_factor),
        (writer.add_rope_scaling_yarn_beta_fast, rope.beta_fast),
        (writer.add_rope_scaling_yarn_beta_slow, rope.beta_slow),
    ):
        if value is not None:
            add(value)


def _llama3_rope_divisors(config: Config) -> NDArray[np.float32]:
    """Llama 3 slows the slow rotations by `factor`, keeps the fast ones, and blends in between.

    Each step rounds as torch's float32 does, where x / tensor is x * (1 / tensor).
    """
    rope, single = config.rope, np.float32
    exponents = np.arange(0, config.head_size, 2, dtype=single) / config.head_size
    frequencies = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(single)
    wavelengths = 2 * np.pi * (1 / frequencies)
    turns = config.unscaled_context * (1 / wavelengths)
    blend = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    blend = blend.clip(0, 1)
    return np.asarray(1 / ((1 - blend) / rope.factor + blend), single)
