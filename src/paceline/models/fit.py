"""Choosing kernels and a context size that the machine has room for, before loading."""

import logging
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from paceline.errors import ModelError, OptionError, ResourceError
from paceline.native.context import Context, MemoryUse
from paceline.native.header import ModelFiles
from paceline.native.host import available_memory
from paceline.native.kernels import kernel_library
from paceline.native.model import Model
from paceline.native.params import uses_gpu
from paceline.options import LoadOptions

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32_768
_SMALLEST_CONTEXT = 256
_HOPELESS = 4  # times the room; extrapolating overstates, since not all memory grows with the cells
_USABLE_SHARE = 0.9  # of available memory; the rest is for Python and everybody else


class NoMemoryError(ModelError):
    """The model remembers nothing between passes."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.files = files

    def __str__(self) -> str:
        return (
            f"{self.files.paths[0]} is an embedding or diffusion model "
            f"({self.files.architecture}), which cannot continue a text."
        )


@dataclass(frozen=True)
class Fit:
    kernels: str
    cells: int


class Reserve(NamedTuple):
    """Bytes to keep free for drafters: in all, and for each cell of the target's context."""

    fixed: int = 0
    per_cell: int = 0


def usable_memory() -> int:
    return int(available_memory() * _USABLE_SHARE)


def fit(
    files: ModelFiles,
    options: LoadOptions,
    outputs: int,
    reserve: Reserve = Reserve(),  # noqa: B008
    snapshots: int = 0,
) -> Fit:
    """Settle what the options leave open."""
    room = usable_memory() - reserve.fixed
    kernels = choose_kernels(files, options, room)
    with closing(Model(files, options, kernels, simulate=True)) as model:

        def shortfall(cells: int) -> int:
            """Bytes missing. Even a simulated context takes some memory for each cell, so a huge
            one is approached in stages."""
            trial = min(cells, 4 * DEFAULT_CONTEXT)
            while True:
                use = _simulate(model, options, trial, outputs, snapshots)
                needed = (use.context + use.compute) * cells // trial + reserve.per_cell * cells
                needed += _unswappable_weights(use, files, options, kernels, room)
                if trial == cells or use.context * cells // trial > _HOPELESS * room:
                    return needed - room
                trial = min(cells, trial * 4)

        cells = _asked_cells(model, options)
        if cells is None:
            cells = min(model.training_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
            while (missing := shortfall(cells)) > 0 and cells // 2 >= _SMALLEST_CONTEXT:
                cells //= 2
        else:
            missing = shortfall(cells)
    if missing > 0:
        raise ResourceError(
            f"{files.paths[0].name} with a context of {cells:,} tokens needs "
            f"{(room + missing) / 2**30:,.1f} GiB of memory, but {max(room, 0) / 2**30:,.1f} GiB "
            "is available; lower ctx_size or choose a smaller quantization."
        )
    return Fit(kernels, cells)


def _asked_cells(model: Model, options: LoadOptions) -> int | None:
    if options.ctx_size is not None:
        return options.ctx_size or model.training_context or None
    if options.kv_unified_per_slot:
        return options.kv_unified_per_slot * options.slots
    return None


def _simulate(
    model: Model, options: LoadOptions, cells: int, outputs: int, snapshots: int
) -> MemoryUse:
    with closing(Context(model, options, cells, outputs, snapshots)) as context:
        if not context.can_generate:
            raise NoMemoryError(model.files)
        return context.host_memory()


def _unswappable_weights(
    use: MemoryUse, files: ModelFiles, options: LoadOptions, kernels: str, room: int
) -> int:
    """Weights that have to stay in memory. Mapped ones can be read from the file again."""
    is_copied = options.weight_loading not in ("auto", "mmap")
    panels = 0 if kernels == "stock" else min(_packable_bytes(files), use.model)
    # Stock repacking copies too, but a model larger than memory can only be a mapped one.
    is_repacked = kernels == "stock" and options.repack and use.model < room // 2
    return panels + use.model * (is_copied or is_repacked)


def _packable_bytes(files: ModelFiles) -> int:
    has_product = kernel_library().has_product
    return sum(tensor.bytes for tensor in files.tensors if has_product(tensor.ggml_type))


def choose_kernels(files: ModelFiles, options: LoadOptions, room: int) -> str:
    if options.kernels == "stock" or not options.repack:
        return "stock"
    library = kernel_library()
    if library.mismatch:
        logger.warning("Using the stock kernels: Paceline's cannot run, as %s.", library.mismatch)
        return "stock"
    available = library.instruction_sets
    if options.kernels != "auto":
        if options.kernels not in available:
            raise OptionError(
                f"This CPU cannot run the {options.kernels} kernels; it has {', '.join(available)}."
            )
        return options.kernels

    panels = _packable_bytes(files)
    copied = files.weight_bytes * (options.weight_loading not in ("auto", "mmap"))
    if uses_gpu(options) or 2 * panels < files.weight_bytes:
        return "stock"
    if panels + copied > room * _USABLE_SHARE:
        logger.warning("Using the stock kernels: repacked weights would not fit in memory.")
        return "stock"
    if available[0] == "portable":
        logger.warning(
            "This CPU has only the portable kernels; kernels=stock is faster but inexact."
        )
    return available[0]
