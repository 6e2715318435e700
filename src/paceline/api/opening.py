"""Bringing a model's weights into memory."""

from contextlib import ExitStack
from typing import TypeVar

from paceline.engine.compute_thread import compute_thread
from paceline.models.fit import Plan
from paceline.native.context import Context
from paceline.native.lazy_buffers import clear_buffers_lazily
from paceline.native.model import Model

SomeContext = TypeVar("SomeContext", bound=Context)


def open_weights(plan: Plan, resources: ExitStack, *, mtp: bool = False) -> Model:
    clear_buffers_lazily()
    simulation = plan.simulation
    model = Model(simulation.model.files, simulation.options, simulation.kernels, mtp=mtp)
    resources.callback(model.close)
    return model


def warmed_up(context: SomeContext, resources: ExitStack) -> SomeContext:
    resources.callback(context.close)
    if context.options.warmup:
        compute_thread.call(context.warm_up)
    return context
