"""KV caches that take memory only as they fill. `kernels/lazy_buffers.cpp` does the work."""

from ctypes import c_size_t, c_void_p

from paceline.native.kernels import kernel_library
from paceline.native.library import bind, bind_brief

_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", c_void_p)


def clear_buffers_lazily() -> None:
    """Keep libllama from touching the KV caches that it creates in host memory from now on."""
    library = kernel_library()
    if not library.mismatch:
        bind_brief("paceline_clear_lazily", None, c_void_p, library=library.c)(_cpu_buffer_type())


def untouched_bytes() -> int:
    """The memory that this process's KV caches will still take as they fill."""
    return int(bind_brief("paceline_untouched_bytes", c_size_t, library=kernel_library().c)())
