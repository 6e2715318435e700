"""The CPU cores and the memory that this process may use."""

import math
from ctypes import c_void_p
from pathlib import Path

import psutil

from paceline.native.cores import performance_cores
from paceline.native.kernels import kernel_library
from paceline.native.library import bind

_CGROUP = Path("/sys/fs/cgroup")

_reserved_bytes = 0

_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", c_void_p)


def default_threads() -> int:
    """Return the number of performance cores, limited by a container's quota."""
    limits = [performance_cores()]
    quota = _read_cgroup("cpu.max")
    if not quota:  # cgroup v1
        quota = _read_cgroup("cpu/cpu.cfs_quota_us") + _read_cgroup("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0].isdecimal():
        limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def thread_count(requested: int) -> int:
    """Return the number of threads to use: `requested`, or the default if that is below 1."""
    return requested if requested > 0 else default_threads()


def available_memory() -> int:
    """Return the bytes that can be allocated without swapping or exceeding a container's limit.

    The memory that the KV caches of loaded models will take as they fill counts as used already.
    """
    available = psutil.virtual_memory().available
    if limit := _container_limit():
        words = _read_cgroup("memory.stat") or _read_cgroup("memory/memory.stat")
        usage = dict(zip(words[::2], words[1::2], strict=False))
        # The page cache counts towards the limit too, but the kernel can reclaim it.
        anonymous = int(usage.get("anon") or usage.get("total_rss") or 0)
        available = min(available, limit - anonymous)
    return max(0, available - untouched_bytes() - _reserved_bytes)


def reserve_memory(size: int) -> None:
    """Count `size` bytes as used, because other processes' KV caches are going to take them."""
    global _reserved_bytes
    _reserved_bytes = size


def total_memory() -> int:
    """Return the machine's memory, or a container's limit if that is less."""
    total = int(psutil.virtual_memory().total)
    return min(total, _container_limit() or total)


def clear_buffers_lazily() -> None:
    """Make host KV caches created from now on take memory only as they fill.

    See `kernels/lazy_buffers.h`.
    """
    library = kernel_library()
    if not library.mismatch:
        library.c.paceline_clear_lazily(_cpu_buffer_type())


def untouched_bytes() -> int:
    """Return how much more memory this process's KV caches will take once they are full."""
    return int(kernel_library().c.paceline_untouched_bytes())


def _container_limit() -> int | None:
    limit = _read_cgroup("memory.max") or _read_cgroup("memory/memory.limit_in_bytes")
    return int(limit[0]) if limit and limit[0].isdecimal() else None


def _read_cgroup(name: str) -> list[str]:
    """Return the words of a cgroup file, or none if it cannot be read."""
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
