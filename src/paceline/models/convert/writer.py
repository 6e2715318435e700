"""Writing an unquantized GGUF file, a slab of one tensor at a time."""

from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np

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
    config.write_to(writer)
    vocabulary.write_to(writer)

    matrix_type = gguf.GGMLQuantizationType[float_type]
    types = [matrix_type if len(each.shape) > 1 and not each.is_added else _F32 for each in tensors]
    total = 0
    for tensor, kind in zip(tensors, types, strict=True):
        size = tensor.size * gguf.GGML_QUANT_SIZES[kind][1]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
        total += size
    computed = config.computed_tensors()
    for key, values in computed.items():
        writer.add_tensor_info(key, values.shape, values.dtype, values.nbytes)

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
        for values in computed.values():
            file.write(values.data)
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
