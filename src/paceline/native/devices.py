"""The devices that this build of libllama can compute on."""

import ctypes
import os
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

_DISCRETE, _INTEGRATED = 1, 2  # the GPU members of `enum ggml_backend_dev_type`
# Device files that show that a GPU is present, with its vendor and the backend to build for it.
_GPU_SIGNS = {"/dev/nvidia0": ("An NVIDIA", "cuda"), "/dev/kfd": ("An AMD", "vulkan")}
_VISIBILITY_VARIABLES = {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"}


@dataclass(frozen=True)
class Device:
    """A CPU, a GPU or an RPC worker's device, which a model can run on."""

    name: str
    description: str
    is_gpu: bool
    free_bytes: int
    total_bytes: int
    handle: int = field(repr=False)
    is_remote: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("CUDA")


def list_devices(rpc: Sequence[str] = ()) -> list[Device]:
    """List the CPU, every GPU that this build can use, and the devices of the workers in `rpc`.

    A worker's devices count as GPUs, and are named RPC0, RPC1 and so on, in that order.
    """
    return [with_memory(device) for device in _devices(rpc)]


def _devices(rpc: Sequence[str] = ()) -> list[Device]:
    """List every device, with the memory sizes of only the remote ones filled in.

    Local ones are not queried, because CUDA keeps some GPU memory for good once it is asked.
    """
    connections = [connect(address) for address in rpc]
    devices = [_describe(handle) for handle in map(_device, range(_count()))]
    remote = (handle for connection in connections for handle in connection.devices)
    # Remote devices are renumbered, because ggml's own numbers keep rising from load to load.
    return devices + [
        replace(with_memory(_describe(handle)), name=f"RPC{index}", is_remote=True)
        for index, handle in enumerate(remote)
    ]


def cpu_device() -> Device:
    return with_memory(next(device for device in _devices() if device.name == "CPU"))


def _describe(handle: int) -> Device:
    name, description = _name(handle).decode(), _description(handle).decode().strip()
    return Device(name, description, _kind(handle) in (_DISCRETE, _INTEGRATED), 0, 0, handle)


def with_memory(device: Device) -> Device:
    """Return the device with its current free and total memory filled in."""
    if device.is_remote:  # `_devices` queried it while the worker was connected
        return device
    free, total = c_size_t(), c_size_t()
    _memory(device.handle, ctypes.byref(free), ctypes.byref(total))
    return replace(device, free_bytes=free.value, total_bytes=total.value)


def choose_gpus(names: Sequence[str], rpc: Sequence[str] = ()) -> list[Device]:
    """Return the GPUs that the `device` and `rpc` options select, in the order of their layers.

    Their memory sizes are not filled in; see `with_memory`.
    """
    wanted = [name.lower() for name in names]
    if wanted in (["none"], ["cpu"]):
        return []
    gpus = {device.name.lower(): device for device in _devices(rpc) if device.is_gpu}
    if wanted in ([], ["gpu"]):
        return _default_gpus(list(gpus.values()))
    for name in names:
        if name.lower() not in gpus:
            known = ", ".join(["cpu", *(gpu.name for gpu in gpus.values())])
            raise OptionError(f"There is no device {name!r}; this build has {known}.")
    return [gpus[name] for name in dict.fromkeys(wanted)]


def _default_gpus(gpus: list[Device]) -> list[Device]:
    """Choose GPUs as libllama does: the discrete ones, or else the integrated ones.

    RPC workers come first, so that the last layers are local and logits need not cross the network.
    """
    local = [gpu for gpu in gpus if not gpu.is_remote]
    discrete = [gpu for gpu in local if _kind(gpu.handle) == _DISCRETE]
    return [gpu for gpu in gpus if gpu.is_remote] + (discrete or local)


def find_buffer_type(name: str, rpc: Sequence[str] = ()) -> int:
    """Return the handle of the ggml buffer type called `name`, such as CPU or CUDA0."""
    handles = [_buffer_type(device.handle) for device in _devices(rpc)]
    known: dict[str, int] = {_buffer_type_name(handle).decode(): handle for handle in handles}
    if name not in known:
        raise OptionError(f"There is no buffer type {name!r}; this build has {', '.join(known)}.")
    return known[name]


def unusable_gpu_advice() -> str | None:
    """Return a warning if the machine has a GPU but this build can use none."""
    are_hidden = any(os.environ.get(name) in ("", "-1") for name in _VISIBILITY_VARIABLES)
    if are_hidden or any(device.is_gpu for device in _devices()):
        return None
    for device_file, (vendor, backend) in _GPU_SIGNS.items():
        if Path(device_file).exists():
            return (
                f"{vendor} GPU is present, but this build of Paceline cannot use it; install the "
                f"{backend} wheel or run `./dev setup --backend {backend}`, or pass device=cpu to "
                "silence this."
            )
    return None
