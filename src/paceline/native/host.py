"""How much of the machine this process may use."""

import math
import os
from pathlib import Path

import psutil

from paceline.native.lazy_buffers import untouched_bytes

_CGROUP = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each physical core, as far as affinity and a container's quota allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _read("cpu.max") or _read("cpu/cpu.cfs_quota_us") + _read("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0].isdecimal():
        limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def thread_count(asked: int) -> int:
    """What a `threads` option means: below 1, the default."""
    return asked if asked > 0 else default_threads()


def available_memory() -> int:
    """Bytes that can be taken without swapping or passing a container's limit.

    What the KV caches of loaded models will take as they fill counts as taken already.
    """
    available = psutil.virtual_memory().available
    limit = _read("memory.max") or _read("memory/memory.limit_in_bytes")
    if limit and limit[0].isdecimal():
        words = _read("memory.stat") or _read("memory/memory.stat")
        usage = dict(zip(words[::2], words[1::2], strict=False))
        # Cached files count towards the limit too, but give way.
        anonymous = int(usage.get("anon") or usage.get("total_rss") or 0)
        available = min(available, int(limit[0]) - anonymous)
    return max(0, available - untouched_bytes())


def _read(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
