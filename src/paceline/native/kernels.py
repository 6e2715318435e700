"""The Python interface to Paceline's CPU kernels, the library that is built from `kernels/`."""

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from paceline.native.arrays import Tokens
from paceline.native.bindings import KERNELS_PATH
from paceline.native.library import address_of, bind_holding_gil, llama

# Fastest first.
INSTRUCTION_SETS = ("avx512-vnni", "avx512", "avx-vnni", "avx2", "neon", "portable")
# The version of the kernels' rounding. Raise it with any change to the bits that they give, so that
# older cache files, which record it, are marked as inexact.
ARITHMETIC = 2
# The work of each thread in one multiply probe, which takes some tens of milliseconds.
_PROBE_MULTIPLY_ADDS = 2**32

_SymbolLookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)
_TOKENIZE_ARGUMENTS = (c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool)
# The result and argument types of each function in kernels/api.cpp.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "paceline_bind": (c_char_p, _SymbolLookup),
    "paceline_variant": (c_void_p, c_char_p),
    "paceline_panel_bytes": (c_size_t, c_int32, c_int64),
    "paceline_store_new": (c_void_p, c_bool),
    "paceline_store_free": (None, c_void_p),
    "paceline_hook_new": (c_void_p, c_void_p, c_void_p, c_bool),
    "paceline_hook_free": (None, c_void_p),
    "paceline_hook_inexact_reason": (c_char_p, c_void_p),
    "paceline_hook_use_shortlists": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
    "paceline_hook_visit": (c_bool, c_void_p, c_bool, c_void_p),
    "paceline_memory_use": (None, c_void_p, c_void_p, c_void_p),
    "paceline_tokenize": (c_int32, c_void_p, *_TOKENIZE_ARGUMENTS),
    "paceline_read_memory": (c_int32, c_void_p, c_void_p, c_size_t, c_int),
    "paceline_multiply_bytes": (c_int32, c_void_p, c_int64),
}
# The same for the functions that are too short to be worth releasing the GIL.
_SIGNATURES_HOLDING_GIL: dict[str, tuple[Any, ...]] = {
    "paceline_draw": (c_int32, c_void_p, c_void_p, c_size_t, c_uint64),
    "paceline_find_repetition": (None, c_void_p, c_void_p, c_size_t, c_int),
    "paceline_count_below": (c_size_t, c_void_p, c_size_t, c_int32),
    "paceline_shared_length": (c_size_t, c_void_p, c_void_p, c_size_t),
    "paceline_hook_set_shortlists": (None, c_void_p, c_void_p, c_size_t),
    "paceline_clear_lazily": (None, c_void_p),
    "paceline_untouched_bytes": (c_size_t,),
    "paceline_guard_mapping": (None, c_void_p, c_size_t, c_void_p),
    "paceline_release_mappings": (None, c_void_p),
}


class KernelLibrary:
    """A loaded libpaceline_kernels, whose C functions are the attributes of `c`."""

    def __init__(self, path: Path) -> None:
        self.c = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.c, name)
            function.restype, function.argtypes = result, arguments
        for name, signature in _SIGNATURES_HOLDING_GIL.items():
            setattr(self.c, name, bind_holding_gil(name, *signature, library=self.c))
        mismatch = self.c.paceline_bind(_SymbolLookup(lambda name: address_of(name.decode())))
        self.mismatch: str | None = mismatch and mismatch.decode()
        """Why the kernels cannot work with the libllama that is loaded, if they cannot."""

    def variant(self, instruction_set: str) -> int | None:
        """Return the address of the kernels for `instruction_set`, or None if the CPU lacks it."""
        address: int | None = self.c.paceline_variant(instruction_set.encode())
        return address

    @property
    def instruction_sets(self) -> list[str]:
        """The instruction sets that this CPU and this build support, fastest first."""
        return [name for name in INSTRUCTION_SETS if self.variant(name)]

    def panel_bytes(self, ggml_type: int, elements: int) -> int:
        """Return the bytes that weights take once repacked, or 0 if their type is read in place."""
        return int(self.c.paceline_panel_bytes(ggml_type, elements))


@cache
def kernel_library() -> KernelLibrary:
    """Load the kernel library that is installed with the package, once."""
    return KernelLibrary(KERNELS_PATH)


class Kernels:
    """One model's kernels: an instruction set, and the store of its repacked weights (panels).

    Close it with the model, after its hooks. `coarse` rounds Q8_0 weights to Q5_0 as they are
    repacked, which is meant for draft models.
    """

    def __init__(
        self, instruction_set: str, library: KernelLibrary | None = None, *, coarse: bool = False
    ) -> None:
        self.library = library or kernel_library()
        self.variant = self.library.variant(instruction_set)
        assert self.variant, f"this CPU has no {instruction_set}"
        self.panel_store = self.library.c.paceline_store_new(coarse)

    def close(self) -> None:
        self.library.c.paceline_store_free(self.panel_store)
        self.panel_store = None


class _ShortlistSpan(ctypes.Structure):
    _fields_ = (
        ("sequence", c_int32),
        ("outputs", c_int32),
        ("size", c_int32),
        ("tokens", c_void_p),
    )


class KernelHook:
    """The ggml eval callback that runs Paceline's kernels in one context; see `kernels/hook.h`."""

    def __init__(self, kernels: Kernels, *, uses_gpu: bool = False) -> None:
        self._c = kernels.library.c
        self.handle = self._c.paceline_hook_new(kernels.variant, kernels.panel_store, uses_gpu)
        self.callback = ctypes.cast(
            self._c.paceline_hook_visit, llama.ggml_backend_sched_eval_callback
        )

    @property
    def inexact_reason(self) -> str | None:
        """Why the forward passes so far may not be batch-invariant, or None if they are."""
        return self._c.paceline_hook_inexact_reason(self.handle).decode(errors="replace") or None

    def use_shortlists(self, vocabulary: int, frequent: int, capacity: int, sequences: int) -> None:
        """Prepare to compute logits for shortlists only. Call it before any forward pass."""
        self._c.paceline_hook_use_shortlists(self.handle, vocabulary, frequent, capacity, sequences)

    def set_shortlists(self, spans: Sequence[tuple[int, int, Tokens]]) -> None:
        """Give the next forward pass each span's sequence, number of outputs, and shortlist."""
        structs = [
            _ShortlistSpan(*span, len(tokens), tokens.ctypes.data) for *span, tokens in spans
        ]
        self._spans = (_ShortlistSpan * len(spans))(*structs)
        self._c.paceline_hook_set_shortlists(self.handle, self._spans, len(spans))

    def close(self) -> None:
        self._c.paceline_hook_free(self.handle)
        self.handle = None


class HardwareProbe:
    """Measures the machine's memory bandwidth and multiply rate, which bound the kernels' speed.

    Each call is one short trial, so that a benchmark can interleave trials with forward passes.
    """

    def __init__(self, instruction_set: str, threads: int, buffer_bytes: int) -> None:
        self._c = kernel_library().c
        self._variant = kernel_library().variant(instruction_set)
        self._threads = threads
        # numpy puts an array of this size on huge pages, as the kernels do their panels.
        self._buffers = np.ones((threads, buffer_bytes // threads), np.uint8)

    def bytes_per_second(self, streams: int) -> float:
        """Measure the memory bandwidth, with each thread reading `streams` interleaved streams."""

        def read(thread: int) -> None:
            buffer = self._buffers[thread]
            self._c.paceline_read_memory(self._variant, buffer.ctypes.data, len(buffer), streams)

        return self._buffers.size / self._time_on_all_threads(read)

    def multiply_adds_per_second(self) -> float:
        """Measure the rate of 8-bit multiply-adds, with the instructions of the 4-bit kernels."""
        seconds = self._time_on_all_threads(
            lambda _: self._c.paceline_multiply_bytes(self._variant, _PROBE_MULTIPLY_ADDS)
        )
        return self._threads * _PROBE_MULTIPLY_ADDS / seconds

    def _time_on_all_threads(self, work: Callable[[int], object]) -> float:
        def timed(thread: int) -> tuple[float, float]:
            started = time.perf_counter()
            work(thread)
            return started, time.perf_counter()

        time.sleep(0.03)  # OpenMP's threads spin for a while after a forward pass
        with ThreadPoolExecutor(self._threads) as pool:
            starts, ends = zip(*pool.map(timed, range(self._threads)), strict=True)
        return float(max(ends) - min(starts))
