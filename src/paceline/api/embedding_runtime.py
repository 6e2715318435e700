"""The runtime of a model that only embeds or ranks."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.api.embedder import open_context
from paceline.api.intake import Messages, Prompt
from paceline.api.loading import Loaded, refuse_drafters
from paceline.api.media import find_projector, open_projector
from paceline.api.opening import open_weights
from paceline.api.runtime import Runtime
from paceline.caching.rollback import Rollback
from paceline.drafting.protocol import Drafter
from paceline.engine.compute_thread import compute_thread
from paceline.engine.request import Listener, Request
from paceline.engine.results import Metrics
from paceline.errors import PromptError
from paceline.models.fit import DEFAULT_CONTEXT
from paceline.native.header import ModelFiles
from paceline.options import RequestOptions


class EmbeddingRuntime(Runtime):
    def _load(self, files: ModelFiles, drafters: Sequence[Drafter]) -> Loaded:
        options = self._options
        refuse_drafters("An embedding model", options, drafters)
        model = open_weights(files, options, self._resources)
        trained = model.training_context or DEFAULT_CONTEXT
        ctx_size = min(options.ctx_size or DEFAULT_CONTEXT, trained)  # BERT has no later positions
        context = open_context(model, options, min(options.step_tokens, ctx_size))
        self._resources.callback(context.close)
        projector = find_projector(files, options)
        media = open_projector(projector, context, self._resources) if projector else None
        if options.warmup:
            compute_thread.call(context.warm_up)
        return Loaded(context, Rollback(context), ctx_size, (), 0, media)

    def _start_engine(self) -> "_NoEngine":
        return _NoEngine()

    def _request(
        self, prompt: Prompt | Messages, options: RequestOptions, listener: Listener, streams: bool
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

    def step(self) -> None: ...
