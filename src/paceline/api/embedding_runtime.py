"""The runtime of a model that only embeds or ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from paceline.api.embedder import simulate_context
from paceline.api.loading import Loaded, refuse_drafters
from paceline.api.opening import open_weights, warmed_up
from paceline.api.projectors import find_projector, open_projector, projector_footprint
from paceline.api.prompts import Messages, Prompt
from paceline.api.runtime import Runtime
from paceline.caching.rollback import Rollback
from paceline.drafting.protocol import Drafter
from paceline.engine.request import Listener, Request
from paceline.engine.results import Metrics
from paceline.errors import PromptError
from paceline.models.fit import settle
from paceline.models.footprint import Footprint, combined
from paceline.models.simulation import DEFAULT_CONTEXT, Simulation
from paceline.native.embedding import EmbeddingContext
from paceline.native.header import ModelFiles
from paceline.native.model import Model
from paceline.native.rehearsal import rehearse
from paceline.options import LoadOptions, RequestOptions


class _Simulation(Simulation):
    def __init__(
        self, files: ModelFiles, projector: ModelFiles | None, options: LoadOptions
    ) -> None:
        super().__init__(files, options)
        self._projector = projector

    @property
    def wanted_cells(self) -> int:
        return min(self.options.step_tokens, _longest_input(self.model, self.options))

    def _measure(self, cells: int) -> Footprint:
        own = simulate_context(self.model, self.options, cells)
        return combined([own, projector_footprint(self._projector, self.options)])


def _longest_input(model: Model, options: LoadOptions) -> int:
    """BERT has no positions beyond those that it was trained on."""
    return min(options.ctx_size or DEFAULT_CONTEXT, model.training_context or DEFAULT_CONTEXT)


class EmbeddingRuntime(Runtime):
    @staticmethod
    def simulator(files: ModelFiles, options: LoadOptions) -> Callable[[LoadOptions], Simulation]:
        rehearse(files, options)
        return partial(_Simulation, files, find_projector(files, options))

    def _load(self, files: ModelFiles, drafters: Sequence[Drafter]) -> Loaded:
        refuse_drafters("An embedding model", self._options, drafters)
        rehearse(files, self._options)
        projector = find_projector(files, self._options)
        plan = settle(partial(_Simulation, files, projector), self._options)
        model, options = open_weights(plan, self._resources), plan.simulation.options
        context = warmed_up(EmbeddingContext(model, options, plan.cells), self._resources)
        media = open_projector(projector, context, self._resources) if projector else None
        ctx_size = _longest_input(model, options)
        return Loaded(context, Rollback(context), ctx_size, (), 0, media)

    def _start_engine(self) -> "_NoEngine":
        return _NoEngine()

    def _request(
        self,
        prompt: Prompt | Messages,
        options: RequestOptions,
        listener: Listener,
        streams: bool,
        tenant: str,
    ) -> Request:
        job = "rerank" if self.embedder.pooling == "rank" else "embed"
        raise PromptError(f"This model cannot continue a text; it was loaded to {job}.")

    @property
    def serves_embeddings(self) -> bool:
        return True

    @property
    def metrics(self) -> Metrics:
        if not (batcher := self.embedder.batcher):
            return super().metrics
        return replace(
            super().metrics,
            prompt_tokens=batcher.tokens,
            passes=batcher.passes,
            requests_in_passes=batcher.inputs_in_passes,
            requests_running=len(batcher.jobs),
        )


class _NoEngine:
    """No request ever gets this far."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.running = self.requests
        self.is_idle = True
        self.metrics = Metrics(requests_running=0, requests_waiting=0)

    def add(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def step(self) -> bool:
        return False
