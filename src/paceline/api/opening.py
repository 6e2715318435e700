"""Loading a model's weights, and giving it a context that fits."""

from contextlib import ExitStack

from paceline.engine.compute_thread import compute_thread
from paceline.models.fit import Reserve, fit
from paceline.native.context import Context
from paceline.native.header import ModelFiles
from paceline.native.model import Model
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
