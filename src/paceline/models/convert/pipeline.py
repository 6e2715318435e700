"""The steps of a conversion, ordered so that a model is refused before its weights are fetched."""

from pathlib import Path

from paceline.errors import ModelError, ModelNotFoundError
from paceline.models.conversions import DESCRIPTION_FILE, Conversions
from paceline.models.convert import bert, decoder
from paceline.models.convert.config import (
    Config,
    UnsupportedError,
    class_name,
    read_json,
    read_sampling_defaults,
)
from paceline.models.convert.quantizer import quantize_in_subprocess
from paceline.models.convert.tensors import plan_tensors, weight_files
from paceline.models.convert.vocabulary import read_vocabulary
from paceline.models.convert.writer import FLOAT_TYPES, write_gguf
from paceline.models.source import Source
from paceline.native.quantize import FILE_TYPES

# Smaller models lose much quality at four bits, and save little memory.
_FOUR_BIT_MIN_PARAMETERS = 1_000_000_000


def default_type(parameters: int) -> str:
    return "Q4_K_M" if parameters >= _FOUR_BIT_MIN_PARAMETERS else "Q8_0"


def convert(source: Source, type_name: str | None, *, progress: bool) -> Path:
    """The cached GGUF file of `source`, made now unless another process gets there first."""
    try:
        return _convert(source, type_name and type_name.upper(), progress)
    except UnsupportedError as error:
        raise ModelError(
            f"Cannot convert {source.name}: {error}; name a GGUF repository of this model "
            "instead, or make a GGUF file with llama.cpp's convert_hf_to_gguf.py."
        ) from error


def _read_config(source: Source) -> Config:
    if "config.json" not in source.files:
        raise UnsupportedError("it has no config.json")
    source.fetch(["config.json"])
    fields = read_json(source.folder / "config.json")
    if (name := class_name(fields)) not in (*decoder.ARCHITECTURES, *bert.CLASSES):
        raise UnsupportedError(
            f"its architecture is {name}, and only Llama, SmolLM2, Qwen2, Qwen3 and BERT "
            "are converted"
        )
    if fields.get("quantization_config"):
        raise UnsupportedError("its weights are already quantized for another runtime")
    if name in decoder.ARCHITECTURES:
        return decoder.read_decoder(source.folder, fields)
    source.fetch(filter(DESCRIPTION_FILE.fullmatch, source.files))
    return bert.read_bert(source.folder, fields)


def _convert(source: Source, type_name: str | None, progress: bool) -> Path:
    config = _read_config(source)
    if type_name and type_name not in FILE_TYPES:
        raise ModelNotFoundError(
            f"{source.name} cannot be converted to {type_name}; "
            f"choose from {', '.join(FILE_TYPES)}."
        )
    source.fetch(filter(DESCRIPTION_FILE.fullmatch, source.files))
    vocabulary = read_vocabulary(source.folder, config.vocab_size)
    sampling = read_sampling_defaults(source.folder)

    weights = weight_files(source)
    source.fetch(weights)
    tensors = plan_tensors([source.folder / name for name in weights], config)
    # Eight bits move a BERT's scores enough to reorder documents, and it is small anyway.
    is_bert = isinstance(config, bert.BertConfig)
    default = "F16" if is_bert else default_type(sum(tensor.size for tensor in tensors))
    type_name = type_name or default
    # The quantizer reads the weights at the precision in which they were published.
    float_type = type_name if type_name in FLOAT_TYPES else tensors[0].dtype

    conversions, name = Conversions(source), Path(source.name).name
    with conversions.workspace() as work:
        if finished := conversions.find(type_name):
            return finished
        model = work / f"{float_type}.gguf"
        write_gguf(
            model, name, config, vocabulary, sampling, tensors, float_type, progress=progress
        )
        if type_name != float_type:
            model = quantize_in_subprocess(model, type_name, progress=progress)
        return conversions.add(model, type_name, default)
