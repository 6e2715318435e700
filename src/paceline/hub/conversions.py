"""Converting safetensors models on demand, and the cache of the GGUF files that result.

converted/<model>-<hash of its name>/
    lock, work/                    held and used by the one process that is converting
    <hash of its files>/           a changed source gets a new folder, and the old one goes
        source.json                the source's name and its default type
        <model>-<TYPE>.gguf
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.errors import ModelNotFoundError
from paceline.hub.folders import LocalModel
from paceline.model_files import METADATA_FILE, WEIGHTS_FILE, ModelSource
from paceline.storage import (
    cache_folder,
    file_lock,
    move_into_place,
    read_cached_json,
    write_cache_file,
)

# Raise this when the converter's output changes.
_CONVERTER_VERSION = 1
# Smaller models lose much quality at four bits, and save little memory. The limit is a judgement.
_FOUR_BIT_MIN_PARAMETERS = 1_000_000_000


def default_type(parameters: int) -> str:
    """Return the default quantization type for a decoder model with `parameters` weights."""
    return "Q4_K_M" if parameters >= _FOUR_BIT_MIN_PARAMETERS else "Q8_0"


def convert_into_cache(source: ModelSource, type_name: str | None, *, progress: bool) -> Path:
    """Convert and quantize a safetensors model, and return the GGUF file's path in the cache.

    If another process is converting the same model, this waits for it and uses its file.
    """
    from paceline.conversion.bert import BertConfig
    from paceline.conversion.checkpoint import read_checkpoint, read_config
    from paceline.conversion.quantize import quantize_in_subprocess
    from paceline.conversion.writer import FLOAT_TYPES, ModelWriter
    from paceline.native.quantize import FILE_TYPES

    config = read_config(source)
    if type_name and type_name.upper() not in FILE_TYPES:
        raise ModelNotFoundError(
            f"{source.name} cannot be converted to {type_name.upper()}; "
            f"choose from {', '.join(FILE_TYPES)}."
        )
    checkpoint = read_checkpoint(source)
    if isinstance(config, BertConfig):
        default = "F16"  # eight bits move its scores enough to reorder documents, and it is small
    else:
        default = default_type(sum(tensor.size for tensor in checkpoint.tensors))
    type_name = (type_name or default).upper()
    # The quantizer reads the weights at the precision in which they were published.
    float_type = type_name if type_name in FLOAT_TYPES else checkpoint.tensors[0].dtype

    cache = ConversionCache(source)
    with cache.workspace() as work:
        if finished := cache.find(type_name):
            return finished
        model = floats = work / f"{float_type}.gguf"
        ModelWriter(checkpoint, float_type).write(floats, progress=progress)
        if type_name != float_type:
            # The quantizer outlives a killed parent briefly, so each run has its own file name.
            model = work / f"{type_name}-{os.urandom(4).hex()}.gguf"
            quantize_in_subprocess(floats, model, type_name, progress=progress)
        return cache.add(model, type_name, default)


class ConversionCache:
    """The cached GGUF files that were converted from the current version of one model."""

    def __init__(self, source: ModelSource) -> None:
        inputs = sorted(
            (name, file.version)
            for name, file in source.files.items()
            if WEIGHTS_FILE.fullmatch(name) or METADATA_FILE.fullmatch(name)
        )
        self._source_name = source.name
        self._stem = re.sub(r"[^\w.-]", "_", Path(source.name).name, flags=re.ASCII)[:96]
        self._home = _root() / f"{self._stem}-{_digest(source.name)}"
        self._folder = self._home / _digest([_CONVERTER_VERSION, inputs])

    def find(self, type_name: str | None) -> Path | None:
        """Return the cached file of a quantization type, or of the default type for None."""
        type_name = type_name or read_cached_json(self._folder / "source.json").get("default_type")
        if not type_name or not type_name.isidentifier():
            return None
        path = self._path(type_name)
        return path if path.is_file() else None

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """Lock the model against other processes, and yield an empty folder to convert it in."""
        work = self._home / "work"
        with file_lock(self._home / "lock"):
            shutil.rmtree(work, ignore_errors=True)  # what a killed process left
            work.mkdir()
            try:
                yield work
            finally:
                shutil.rmtree(work, ignore_errors=True)

    def add(self, finished: Path, type_name: str, default_type: str) -> Path:
        """Move the converted file `finished` into the cache, and delete outdated conversions."""
        record = {"name": self._source_name, "default_type": default_type}
        write_cache_file(self._folder / "source.json", json.dumps(record))
        move_into_place(finished, self._path(type_name))
        for other in self._home.glob("*/source.json"):
            if other.parent != self._folder:
                shutil.rmtree(other.parent, ignore_errors=True)
        return self._path(type_name)

    def _path(self, type_name: str) -> Path:
        return self._folder / f"{self._stem}-{type_name.upper()}.gguf"


def converted_models() -> Iterator[LocalModel]:
    """Yield every converted model in the cache."""
    for file in _root().glob("*/*/source.json"):
        record = read_cached_json(file)
        for path in file.parent.glob("*.gguf") if "name" in record else ():
            tag = path.stem.rpartition("-")[2]
            is_default = tag == record.get("default_type")
            yield LocalModel(f"{record['name']}:{tag}", path, "converted", is_default=is_default)


def _root() -> Path:
    return cache_folder() / "converted"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
