"""The load options that divide a model among devices."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat

from paceline.options.base import INT32_MAX, CommaSeparated, Names, Options, SlashSeparated, option
from paceline.options.overrides import Placements


class DeviceOptions(Options):
    device: Names = option((), "Devices to offload to, by name; or gpu, or cpu (none).", "-dev")
    gpu_layers: int | Literal["auto", "all"] = option(
        "auto",
        "Layers to offload: a number, or all.",
        "-ngl --n-gpu-layers",
        variable="N_GPU_LAYERS",
    )
    split_mode: Literal["none", "layer", "row", "tensor"] = option(
        "layer", "How to divide the model among GPUs.", "-sm"
    )
    tensor_split: Annotated[tuple[NonNegativeFloat, ...], CommaSeparated, SlashSeparated] = option(
        (), "Each GPU's share, as in 3,1.", "-ts"
    )
    main_gpu: int = option(0, "The GPU to use with split_mode none.", "-mg", ge=0, le=INT32_MAX)
    cpu_moe: bool = option(False, "Keep all experts on the CPU.", "-cmoe")
    n_cpu_moe: int = option(
        0, "Keep the first N layers' experts on the CPU.", "-ncmoe", ge=0, le=4096
    )
    n_cpu_ffn: int = option(0, "Keep the first N dense FFNs on the CPU.", "-ncffn", ge=0, le=4096)
    override_tensor: Placements = option((), "Place tensors by name: PATTERN=BUFFER.", "-ot")
    moe_cache_mib: int = option(0, "GPU memory for experts kept on the CPU.", ge=0, le=INT32_MAX)
