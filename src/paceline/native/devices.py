"""The devices that this build of libllama can compute on."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field, replace
from pathlib import Path

from paceline.errors import OptionError
from paceline.native.library import bind
from paceline.native.rpc import connect

_count = bind("ggml_backend_dev_count", c_size_t)
_device = bind("ggml_backend_dev_get", c_void_p, c_size_t)
_name = bind("ggml_backend_dev_name", c_char_p, c_void_p)
_description = bind("ggml_backend_dev_description", c_char_p, c_void_p)
_kind = bind("ggml_backend_dev_type", c_int, c_void_p)
_memory = bind("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
_buffer_type = bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
_buffer_type_name = bind("ggml_backend_buft_name", c_char_p, c_void_p)

_DISCRETE, _INTEGRATED = 1, 2
_GPU_SIGNS = {"/dev/nvidia0": ("An NVIDIA", "cuda"), "/dev/kfd": ("An AMD", "vulkan")}


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    is_gpu: bool
    free_bytes: int
    total_bytes: int
    handle: int = field(repr=False)
    is_remote: bool = False


def list_devices(rpc: Sequence[str] = ()) -> list[Device]:
    """The CPU, every GPU that this build can use, and the devices of the workers in `rpc`. Those
    count as GPUs, and are called RPC0, RPC1 and so on, in that order."""
    devices = [_describe(handle) for handle in map(_device, range(_count()))]
    connections = [connect(address) for address in rpc]
    remote = (handle for connection in connections for handle in connection.devices)
    # ggml's own numbers run on from one load to the next.
    return devices + [
        replace(_describe(handle), name=f"RPC{index}", is_remote=True)
        for index, handle in enumerate(remote)
    ]


def cpu_device() -> Device:
    return next(device for device in list_devices() if device.name == "CPU")


def _describe(handle: int) -> Device:
    free, total = c_size_t(), c_size_t()
    _memory(handle, ctypes.byref(free), ctypes.byref(total))
    name, description = _name(handle).decode(), _description(handle).decode().strip()
    is_gpu = _kind(handle) in (_DISCRETE, _INTEGRATED)
    return Device(name, description, is_gpu, free.value, total.value, handle)


def choose_gpus(names: Sequence[str], rpc: Sequence[str] = ()) -> list[Device]:
    """The GPUs that the `device` and `rpc` options name, in the order in which they get layers."""
    wanted = [name.lower() for name in names]
    if wanted in (["none"], ["cpu"]):
        return []
    gpus = {device.name.lower(): device for device in list_devices(rpc) if device.is_gpu}
    if wanted in ([], ["gpu"]):
        return _preferred(list(gpus.values()))
    for name in names:
        if name.lower() not in gpus:
            known = ", ".join(["cpu", *(gpu.name for gpu in gpus.values())])
            raise OptionError(f"There is no device {name!r}; this build has {known}.")
    return [gpus[name] for name in dict.fromkeys(wanted)]


def _preferred(gpus: list[Device]) -> list[Device]:
    """As libllama chooses. Workers come first, so that logits need not cross the network."""
    local = [gpu for gpu in gpus if not gpu.is_remote]
    discrete = [gpu for gpu in local if _kind(gpu.handle) == _DISCRETE]
    return [gpu for gpu in gpus if gpu.is_remote] + (discrete or local)


def find_buffer_type(name: str, rpc: Sequence[str] = ()) -> int:
    handles = [_buffer_type(device.handle) for device in list_devices(rpc)]
    known: dict[str, int] = {_buffer_type_name(handle).decode(): handle for handle in handles}
    if name not in known:
        raise OptionError(f"There is no buffer type {name!r}; this build has {', '.join(known)}.")
    return known[name]


def unusable_gpu_advice() -> str | None:
    """What to tell a user whose machine has a GPU, if this build can use none."""
    if any(device.is_gpu for device in list_devices()):
        return None
    for sign, (vendor, backend) in _GPU_SIGNS.items():
        if Path(sign).exists():
            return (
                f"{vendor} GPU is present, but this build of llama-cpp-python cannot use it; "
                f"run `./dev setup --backend {backend}`, or pass device=cpu to silence this."
            )
    return None
