"""Simulated loads, which read no weights and allocate nothing, and the choice of kernels."""

import logging
from abc import ABC, abstractmethod
from contextlib import ExitStack

from paceline.errors import OptionError
from paceline.loader.footprint import (
    HOST,
    DeviceUsage,
    Footprint,
    maps_weights,
    sum_footprints,
    usable_memory,
)
from paceline.loader.panels import panel_sizes
from paceline.native.header import ModelFiles
from paceline.native.kernels import kernel_library
from paceline.native.model import Model
from paceline.native.params import used_gpus
from paceline.options import LoadOptions

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32_768
"""The context size that is tried first if none is set. It then shrinks or grows to suit memory."""
_MAX_SIMULATED_CONTEXT = 2**17  # Even a simulated context takes some memory for each token.
_MAX_PANEL_FRACTION = 0.9  # of the usable memory; with more, the stock kernels are used


class Simulation(ABC):
    """A simulated load of a model with one placement on devices, which predicts its memory.

    There is a subclass for each kind of model, which says what contexts that kind creates.
    """

    is_resizable = False
    """Whether the context size may be chosen to fit the memory, if the options do not set it."""

    def __init__(self, files: ModelFiles, options: LoadOptions, *, mtp: bool = False) -> None:
        self.options = options
        self.kernels = choose_kernels(files, options)
        self._resources = ExitStack()
        self._footprints: dict[int, Footprint] = {}
        self.models: list[Model] = []
        """The simulated target model, followed by those of its drafters with files of their own."""
        self.draft_options: list[LoadOptions] = []
        self.model = self._simulate_model(files, options, self.kernels, mtp=mtp)

    def _simulate_model(
        self, files: ModelFiles, options: LoadOptions, kernels: str, *, mtp: bool = False
    ) -> Model:
        model = Model(files, options, kernels, simulate=True, mtp=mtp)
        self._resources.callback(model.close)
        self.models.append(model)
        return model

    @property
    @abstractmethod
    def wanted_ctx_size(self) -> int:
        """The context size that the options ask for, or the one to try first if they do not."""

    @abstractmethod
    def _measure(self, ctx_size: int) -> Footprint: ...

    def checkpoint_bytes(self, ctx_size: int) -> int:
        """Estimate the bytes of all checkpoints in a full context, ignoring their RAM budget."""
        return 0

    def footprint(self, ctx_size: int) -> Footprint:
        """Predict the memory that the load takes on each device, for a context of `ctx_size`."""
        if ctx_size > _MAX_SIMULATED_CONTEXT:
            return self._extrapolate(ctx_size)
        if ctx_size not in self._footprints:
            adapters = self.model.adapters.loras
            adapter_usage = DeviceUsage(
                weights=sum(adapter.path.stat().st_size for adapter in adapters)
            )
            self._footprints[ctx_size] = sum_footprints(
                [self._measure(ctx_size), {HOST: adapter_usage}]
            )
        return self._footprints[ctx_size]

    def _extrapolate(self, ctx_size: int) -> Footprint:
        half = _MAX_SIMULATED_CONTEXT // 2
        small, large = self.footprint(half), self.footprint(_MAX_SIMULATED_CONTEXT)

        def extend(first: int, second: int) -> int:
            return first + (second - first) * (ctx_size - half) // half

        return {name: DeviceUsage(*map(extend, small[name], large[name])) for name in large}

    def close(self) -> None:
        self._resources.close()


def choose_kernels(files: ModelFiles, options: LoadOptions) -> str:
    """Choose the instruction set of Paceline's kernels for a model, or "stock" for llama.cpp's."""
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
                f"This CPU or this build lacks the {options.kernels} kernels, and has "
                f"{', '.join(available)}. A build with CMAKE_ARGS=-DPACELINE_KERNELS=all has "
                "all that the CPU can run."
            )
        return options.kernels

    panels, budget = panel_sizes(files, options), usable_memory() * _MAX_PANEL_FRACTION
    if used_gpus(options):
        # The output is not exact anyway, so the kernels are used only where they are sure to help.
        # The GPU copies the CPU's weights from the file for a prefill, so both copies must fit.
        has_room = panels.in_file + panels.repacked <= budget
        is_useful = panels.repacked and available[0] != "portable" and not options.moe_cache_mib
        return available[0] if has_room and is_useful else "stock"
    copied = 0 if maps_weights(options) else files.weight_bytes
    if options.fit == "on" and panels.repacked + copied > budget:
        logger.warning("Using the stock kernels: repacked weights would not fit in memory.")
        return "stock"
    if available[0] == "portable":
        logger.warning(
            "This CPU has only the portable kernels; kernels=stock is faster but inexact."
        )
    return available[0]
