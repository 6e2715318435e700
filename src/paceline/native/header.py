"""Reading the header of a GGUF file, without loading the model."""

import ctypes
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import ModelError, ModelNotFoundError
from paceline.model_files import refusal_hint
from paceline.native.library import bind, llama
from paceline.native.log import capture_log


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


_open = bind("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
_free = bind("gguf_free", None, c_void_p)
_find_key = bind("gguf_find_key", c_int64, c_void_p, c_char_p)
_key_count = bind("gguf_get_n_kv", c_int64, c_void_p)
_key_name = bind("gguf_get_key", c_char_p, c_void_p, c_int64)
_key_type = bind("gguf_get_kv_type", c_int, c_void_p, c_int64)
_data_offset = bind("gguf_get_data_offset", c_size_t, c_void_p)
_tensor_count = bind("gguf_get_n_tensors", c_int64, c_void_p)
_tensor_type = bind("gguf_get_tensor_type", c_int, c_void_p, c_int64)
_tensor_name = bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
_tensor_shape = bind("gguf_get_tensor_ne", ctypes.POINTER(c_int64), c_void_p, c_int64)
_tensor_size = bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
_tensor_offset = bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
_type_name = bind("ggml_type_name", c_char_p, c_int)

# The members of `enum gguf_type` that are read here, and the getter for each.
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _UINT64 = 4, 5, 6, 7, 8, 10
_GETTERS = {
    _UINT32: bind("gguf_get_val_u32", c_uint32, c_void_p, c_int64),
    _INT32: bind("gguf_get_val_i32", ctypes.c_int32, c_void_p, c_int64),
    _UINT64: bind("gguf_get_val_u64", ctypes.c_uint64, c_void_p, c_int64),
    _FLOAT32: bind("gguf_get_val_f32", ctypes.c_float, c_void_p, c_int64),
    _BOOL: bind("gguf_get_val_bool", c_bool, c_void_p, c_int64),
    _STRING: bind("gguf_get_val_str", c_char_p, c_void_p, c_int64),
}

# Together, these are the architectures to which `llama_model::create_memory` gives no KV cache.
# The first set is `llm_arch_is_diffusion`. Compare both with llama.cpp when it is upgraded.
_DIFFUSION_ARCHITECTURES = frozenset({"dream", "llada", "llada-moe", "rnd1"})
_ENCODER_ARCHITECTURES = frozenset(
    {"bert", "modern-bert", "nomic-bert", "nomic-bert-moe", "neo-bert", "eurobert"}
    | {"jina-bert-v2", "jina-bert-v3", "gemma-embedding", "gemma-embedding2"}
    | {"clef", "wavtokenizer-dec", "kokoro", "tiny-voca"}
)


class ModelKind(Enum):
    """How a model is run, which decides the runtime that serves it."""

    TEXT = auto()
    """Has a KV cache or a recurrent state, and generates token by token. It can embed too."""
    EMBEDDING = auto()
    """An encoder without a KV cache, such as BERT. It can only embed or rerank."""
    DIFFUSION = auto()
    """Has no KV cache, and generates by unmasking tokens over several forward passes."""


@cache
def tensor_types() -> dict[str, int]:
    """Return the number of every ggml type by its name in upper case, such as Q4_K.

    They are read from ggml and not from the gguf package, which lacks the newest types and whose
    import would slow every start.
    """
    count = llama.llama_model_quantize_default_params().output_tensor_type  # GGML_TYPE_COUNT
    return {
        name.decode().upper(): number for number in range(count) if (name := _type_name(number))
    }


class TensorInfo(NamedTuple):
    """A tensor's name, type and size, and the place of its data in a GGUF file."""

    name: str
    ggml_type: int
    bytes: int
    elements: int
    columns: int
    path: Path
    offset: int

    @property
    def type_name(self) -> str:
        """The name of the tensor's ggml type in upper case, such as Q4_K."""
        name: bytes = _type_name(self.ggml_type)
        return name.decode().upper()

    @property
    def layer(self) -> int | None:
        """The number of the layer that the tensor belongs to, or None if it belongs to none."""
        found = re.match(r"blk\.(\d+)\.", self.name)
        return int(found[1]) if found else None


@dataclass(frozen=True)
class ModelFiles:
    """A model's GGUF file or shards, and what their headers say."""

    paths: tuple[Path, ...]
    architecture: str
    tensors: tuple[TensorInfo, ...]
    kind: ModelKind = ModelKind.TEXT
    has_pooling: bool = False
    """Whether the metadata names a pooling type, as that of a model trained for embeddings does."""

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)

    def find(self, part: str) -> TensorInfo | None:
        """Return the first tensor whose name contains `part`, if there is one."""
        return next((tensor for tensor in self.tensors if part in tensor.name), None)

    @property
    def borrows_memory(self) -> bool:
        """Whether this is a draft head that attends to its target's KV cache, as Gemma 4's does."""
        return self.architecture == "gemma4-assistant"

    @property
    def has_mtp_layers(self) -> bool:
        return self.borrows_memory or self.find(".nextn.eh_proj.") is not None

    @property
    def is_head(self) -> bool:
        """Whether this is a draft head, which can run only beside a target model."""
        is_mtp_alone = self.has_mtp_layers and not self.find("blk.0.")
        return self.architecture in ("eagle3", "dflash") or self.borrows_memory or is_mtp_alone


def read_headers(paths: Sequence[Path]) -> ModelFiles:
    """Read the headers of a model's shards. Raise a `ModelError` if one is missing or damaged."""
    shards = [_read_header(path) for path in paths]
    tensors = tuple(tensor for shard in shards for tensor in shard.tensors)
    return replace(shards[0], paths=tuple(paths), tensors=tensors)


def read_metadata(path: Path) -> dict[str, Any]:
    """Read the numbers and texts in a GGUF file's header, and leave out its arrays."""
    with _open_header(path) as header:
        values = {
            _key_name(header, index): _GETTERS[kind](header, index)
            for index in range(_key_count(header))
            if (kind := _key_type(header, index)) in _GETTERS
        }
    return {_as_text(key): _as_text(value) for key, value in values.items()}


def _as_text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@contextmanager
def _open_header(path: Path) -> Iterator[int]:
    _check_magic(path)
    with capture_log() as log:
        header = _open(os.fsencode(path), _InitParams(no_alloc=True))
    if not header:
        hint = refusal_hint(path, log.reason)
        raise ModelError(f"{path} is truncated or damaged: {log.reason}.{hint}")
    try:
        yield header
    finally:
        _free(header)


def _read_header(path: Path) -> ModelFiles:
    with _open_header(path) as header:
        tensors = tuple(_read_tensor(path, header, i) for i in range(_tensor_count(header)))
        end = max((tensor.offset + tensor.bytes for tensor in tensors), default=0)
        name = _read_value(header, "general.architecture", _STRING, default=b"")
        architecture = name.decode(errors="replace")
        kind = _read_kind(header, architecture)
        has_pooling = _find_key(header, f"{architecture}.pooling_type".encode()) >= 0
    if (actual := path.stat().st_size) < end:
        raise ModelError(f"{path} is truncated: it has {actual:,} of {end:,} bytes.")
    return ModelFiles((path,), architecture, tensors, kind, has_pooling)


def _read_value(header: int, key: str, value_type: int, *, default: Any) -> Any:
    """Read a metadata value, or return the default if it is missing or has another type."""
    index = _find_key(header, key.encode())
    if index < 0 or _key_type(header, index) != value_type:
        return default
    return _GETTERS[value_type](header, index)


def _read_kind(header: int, architecture: str) -> ModelKind:
    if architecture in _DIFFUSION_ARCHITECTURES:
        return ModelKind.DIFFUSION
    if architecture in _ENCODER_ARCHITECTURES:
        return ModelKind.EMBEDDING
    # LFM's non-causal decision models share their architecture's name with its text models.
    is_causal = _read_value(header, f"{architecture}.attention.causal", _BOOL, default=True)
    decision_layers = _read_value(header, "lfm2.decision.block_count", _UINT32, default=0)
    if not is_causal and (architecture == "lfm3" or (architecture == "lfm2" and decision_layers)):
        return ModelKind.EMBEDDING
    return ModelKind.TEXT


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
