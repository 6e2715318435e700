"""The one pool of ggml's threads, which every context of the process computes on.

A build without OpenMP, as on a Mac, would otherwise start and end its threads in every forward
pass. With a pool for each context, the target's idle threads would spin while a drafter's work.
"""

import ctypes
import os
import threading
from ctypes import c_bool, c_int, c_uint32, c_void_p
from typing import Any

from paceline.native.library import bind

_MAX_THREADS = 512  # GGML_MAX_N_THREADS


class _Params(ctypes.Structure):
    """A `ggml_threadpool_params`."""

    _fields_ = (
        ("cpumask", c_bool * _MAX_THREADS),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


_init_params = bind("ggml_threadpool_params_init", None, ctypes.POINTER(_Params), c_int)
_new_pool = bind("ggml_threadpool_new", c_void_p, ctypes.POINTER(_Params))
_attach = bind("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)


class ThreadPool:
    """A `ggml_threadpool` that grows on demand. Hold `lock` from `attach` to the end of a pass."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.Lock()
        self._handle, self._threads = None, 0

    def attach(self, context: Any, threads: int) -> None:
        """Make a context run its next forward pass in the pool, on up to `threads` threads."""
        if threads > self._threads:
            # The smaller pool is not freed, since contexts still point to it. Its threads sleep.
            params = _Params()
            _init_params(params, threads)
            self._handle, self._threads = _new_pool(params), threads
        _attach(context, self._handle, self._handle)


thread_pool = ThreadPool()
