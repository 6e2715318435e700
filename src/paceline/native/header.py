"""What a GGUF file says about itself, read without loading it."""

import ctypes
import math
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from paceline.errors import ModelError, ModelNotFoundError
from paceline.native.library import bind
from paceline.native.log import capture_log


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


_open = bind("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
_free = bind("gguf_free", None, c_void_p)
_find_key = bind("gguf_find_key", c_int64, c_void_p, c_char_p)
_key_type = bind("gguf_get_kv_type", c_int, c_void_p, c_int64)
_string = bind("gguf_get_val_str", c_char_p, c_void_p, c_int64)
_data_offset = bind("gguf_get_data_offset", c_size_t, c_void_p)
_tensor_count = bind("gguf_get_n_tensors", c_int64, c_void_p)
_tensor_type = bind("gguf_get_tensor_type", c_int, c_void_p, c_int64)
_tensor_name = bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
_tensor_shape = bind("gguf_get_tensor_ne", ctypes.POINTER(c_int64), c_void_p, c_int64)
_tensor_size = bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
_tensor_offset = bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)

_STRING = 8


class TensorInfo(NamedTuple):
    name: str
    ggml_type: int
    bytes: int
    elements: int
    columns: int
    path: Path
    offset: int


@dataclass(frozen=True)
class ModelFiles:
    """The parts of one model, each of them a whole GGUF file."""

    paths: tuple[Path, ...]
    architecture: str
    tensors: tuple[TensorInfo, ...]
    has_pooling: bool = False
    """Whether it says how to make an embedding of its rows."""

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)

    def find(self, part: str) -> TensorInfo | None:
        """The first tensor with this in its name."""
        return next((tensor for tensor in self.tensors if part in tensor.name), None)

    @property
    def borrows_memory(self) -> bool:
        """Gemma 4's MTP head attends to its target's cells, and has none of its own."""
        return self.architecture == "gemma4-assistant"

    @property
    def has_mtp_layers(self) -> bool:
        return self.borrows_memory or self.find(".nextn.eh_proj.") is not None

    @property
    def is_head(self) -> bool:
        """Whether it can only draft for another model."""
        is_mtp_alone = self.has_mtp_layers and not self.find("blk.0.")
        return self.architecture in ("eagle3", "dflash") or self.borrows_memory or is_mtp_alone


def read_headers(paths: Sequence[Path]) -> ModelFiles:
    parts = [_read_header(path) for path in paths]
    tensors = tuple(tensor for part in parts for tensor in part.tensors)
    return replace(parts[0], paths=tuple(paths), tensors=tensors)


def _read_header(path: Path) -> ModelFiles:
    _check_magic(path)
    with capture_log() as log:
        header = _open(os.fsencode(path), _InitParams(no_alloc=True))
    if not header:
        raise ModelError(f"{path} is truncated or damaged: {log.reason}.")
    try:
        tensors = tuple(_read_tensor(path, header, i) for i in range(_tensor_count(header)))
        end = max((tensor.offset + tensor.bytes for tensor in tensors), default=0)
        key = _find_key(header, b"general.architecture")
        is_named = key >= 0 and _key_type(header, key) == _STRING
        architecture = _string(header, key).decode(errors="replace") if is_named else ""
        has_pooling = _find_key(header, f"{architecture}.pooling_type".encode()) >= 0
    finally:
        _free(header)
    if (actual := path.stat().st_size) < end:
        raise ModelError(f"{path} is truncated: it has {actual:,} of {end:,} bytes.")
    return ModelFiles((path,), architecture, tensors, has_pooling)


def _read_tensor(path: Path, header: int, index: int) -> TensorInfo:
    return TensorInfo(
        _tensor_name(header, index).decode(errors="replace"),
        _tensor_type(header, index),
        _tensor_size(header, index),
        math.prod(_tensor_shape(header, index)[:4]),
        _tensor_shape(header, index)[0],
        path,
        _data_offset(header) + _tensor_offset(header, index),
    )


def _check_magic(path: Path) -> None:
    try:
        if not path.exists():
            raise ModelNotFoundError(f"There is no file {path}.")
        if not path.is_file():
            raise ModelError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    if magic != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file.")
