"""Identifies the model and the options that a saved KV state is valid for.

libllama itself checks little more than a state's sizes when it loads one.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import xxhash
from pydantic import BaseModel

from paceline.native.bindings import LIBLLAMA_PATH, LLAMA_CPP_PYTHON
from paceline.native.context import Context
from paceline.native.kernels import ARITHMETIC
from paceline.storage import cache_folder

# The version of libllama's format for sequence states. When it changes, old files need migrating.
_STATE_VERSION = 4
# The load options that change the layout or the values of a KV cache.
_LAYOUT_OPTIONS = {
    *("cache_type_k", "cache_type_v", "override_kv", "rope_scaling", "rope_freq_base"),
    *("yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor", "yarn_beta_slow", "yarn_beta_fast"),
}
_READ_BYTES = 2**22


class CacheFingerprint(BaseModel, defer_build=True):
    """The model, options and build that computed a KV state.

    It is written into cache files as `origin`, so its field names are part of their format.
    """

    model_name: str
    model: str
    """A digest of the model's files."""
    adapters: list[str]
    """The adapter scales of a cache file's conversation. Empty for a context, where they vary."""
    layout: dict[str, Any]
    """The load options that must be the same for a saved KV state to be usable."""
    kernels: str
    build: str

    @classmethod
    def of(cls, context: Context) -> "CacheFingerprint":
        model, options = context.model, context.options
        kernels = f"paceline {ARITHMETIC}" if model.kernels else "stock"
        with LIBLLAMA_PATH.open("rb") as library:  # ggml runs the operators that our kernels lack
            build = digest([library])
        model_digest = digest(model.open_files.files)
        model.open_files.check()
        return cls(
            model_name=os.fsencode(model.files.paths[0].name).decode(errors="replace"),
            model=model_digest,
            adapters=[],
            layout={
                "state_version": _STATE_VERSION,
                "separate_slots": 0 if options.is_unified else context.sequences,
                "flash_attn": options.flash_attn != "off",
                "rope_freq_scale": options.frequency_scale,
                **options.model_dump(mode="json", include=_LAYOUT_OPTIONS),
                **_long_rope_layout(context),
            },
            kernels="gpu" if model.on_gpu else kernels,
            build=f"llama-cpp-python {LLAMA_CPP_PYTHON} {build}",
        )

    @property
    def fingerprint(self) -> str:
        """A hash of 16 hex digits, equal for contexts that can load each other's KV state."""
        text = json.dumps([self.model, self.adapters, self.layout], sort_keys=True)
        return xxhash.xxh3_64_hexdigest(text.encode())

    def find_mismatch(self, other: "CacheFingerprint") -> str | None:
        """Say why a KV state with the fingerprint `other` is unusable here, or return None."""
        if other.model != self.model:
            return f"it was saved with another model ({other.model_name!r:.100})"
        for name, theirs in other.layout.items():
            if (ours := self.layout.get(name)) != theirs:
                return f"it was saved with {name:.40} {theirs!r:.60}, not {ours!r:.60}"
        return None

    def rounds_like(self, other: "CacheFingerprint") -> bool:
        """Whether `other` has the same kernels and ggml build, and so computes the same bits."""
        return (self.kernels, self.build) == (other.kernels, other.build)


def _long_rope_layout(context: Context) -> dict[str, bool]:
    """The `layout` entry for whether long RoPE factors are in use; empty if the model has none.

    libllama picks the short or the long factors by the size of the context.
    """
    model = context.model
    if not any(tensor.name.startswith("rope_factors_long") for tensor in model.files.tensors):
        return {}
    original = model.metadata(f"{model.files.architecture}.rope.scaling.original_context_length")
    capacity = context.size // (1 if context.options.is_unified else context.sequences)
    return {"long_rope": capacity > int(original or model.training_context)}


def digest(files: Sequence[BinaryIO]) -> str:
    """Hash the files' contents. The result is cached on disk for as long as they are unchanged."""
    stats = [os.fstat(file.fileno()) for file in files]
    versions = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    memo = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(json.dumps(versions).encode())
    with contextlib.suppress(OSError, ValueError):
        if len(known := memo.read_text()) == 32:
            return known
    hasher = xxhash.xxh3_128()
    for file, stat in zip(files, stats, strict=True):
        for offset in range(0, stat.st_size, _READ_BYTES):
            hasher.update(os.pread(file.fileno(), _READ_BYTES, offset))
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(hasher.hexdigest())
    return hasher.hexdigest()
