"""Loading a model's weights, and giving it a context that fits."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from paceline.engine.compute_thread import compute_thread
from paceline.errors import ResourceError
from paceline.models.fit import Reserve, choose_kernels, fit, usable_memory
from paceline.native.context import Context
from paceline.native.header import ModelFiles
from paceline.native.model import Model
from paceline.native.rehearsal import rehearse
from paceline.options import LoadOptions


def open_model(
    files: ModelFiles,
    options: LoadOptions,
    outputs: int,
    reserve: Reserve,
    resources: ExitStack,
    *,
    coarse: bool = False,
    mtp: bool = False,
    snapshots: int = 0,
) -> tuple[Context, int]:
    """The files must have been rehearsed. Also returns the cells that were asked for."""
    plan = fit(files, options, outputs, reserve, snapshots)
    model = Model(files, options, plan.kernels, coarse=coarse, mtp=mtp)
    resources.callback(model.close)
    context = Context(model, options, plan.cells, outputs, snapshots)
    resources.callback(context.close)
    if options.warmup:
        compute_thread.call(context.warm_up)
    return context, plan.cells


def open_weights(files: ModelFiles, options: LoadOptions, resources: ExitStack) -> Model:
    """For a model whose context holds only one pass, so that there is no size to choose."""
    rehearse(files, options)
    model = Model(files, options, choose_kernels(files, options, usable_memory()))
    resources.callback(model.close)
    return model


def check_room(
    model: Model, options: LoadOptions, make_context: Callable[[Model], Context], advice: str
) -> None:
    with (
        closing(Model(model.files, options, model.kernels_name, simulate=True)) as simulated,
        closing(make_context(simulated)) as trial,
    ):
        use, cells = trial.host_memory(), trial.cells
    if (needed := use.context + use.compute) > (room := usable_memory()):
        raise ResourceError(
            f"Reading {cells:,} tokens needs {needed / 2**30:,.1f} GiB of memory, but "
            f"{room / 2**30:,.1f} GiB is available; {advice}."
        )
