"""Quantizing a GGUF file with libllama."""

import ctypes
import os
from pathlib import Path

from paceline.errors import ModelError, OptionError, ResourceError
from paceline.native.library import llama
from paceline.native.log import capture_log

# The values of `llama_ftype` that need no importance matrix.
FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q8_0": 7,
    "Q6_K": 18,
    "Q5_K_M": 17,
    "Q5_K_S": 16,
    "Q5_1": 9,
    "Q5_0": 8,
    "Q4_K_M": 15,
    "Q4_K_S": 14,
    "Q4_1": 3,
    "Q4_0": 2,
    "IQ4_NL": 25,
    "IQ4_XS": 30,
    "MXFP4_MOE": 38,
    "Q3_K_L": 13,
    "Q3_K_M": 12,
    "Q3_K_S": 11,
    "IQ3_M": 27,
    "IQ3_S": 26,
    "Q2_K": 10,
    "Q2_0": 41,
    "TQ2_0": 37,
    "TQ1_0": 36,
    "Q1_0": 40,
}
# libllama's default of 8 GiB would hold a whole embedding table as floats.
_BUFFER_BYTES = 64 << 20


def quantize(source: Path, target: Path, type_name: str) -> None:
    """Write the F32, F16 or BF16 model `source` to `target` as one of `FILE_TYPES`.

    After a failure `target` may hold part of a file.
    """
    if type_name not in FILE_TYPES:
        raise OptionError(f"Cannot quantize to {type_name}; choose from {', '.join(FILE_TYPES)}.")
    params = llama.llama_model_quantize_default_params()
    params.ftype = FILE_TYPES[type_name]
    params.max_buf_size = _BUFFER_BYTES
    with capture_log() as log:
        failed = llama.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.byref(params)
        )
    if not failed:
        return
    # A C++ stream reports that a write failed, but not why.
    if any("iostream" in error for error in log.errors):
        raise ResourceError(f"Cannot write {target}: the disk is full or not writable.")
    reason = log.reason.removeprefix("failed to quantize: ")
    raise ModelError(f"Cannot quantize {source.name} to {type_name}: {reason}.")
