"""The runtime of a model that unmasks a reply."""

import math
from collections.abc import Sequence

from paceline.api.embedder import Embedder
from paceline.api.intake import Messages, Prompt
from paceline.api.loading import Loaded, refuse_drafters
from paceline.api.opening import check_room, open_weights
from paceline.api.runtime import Runtime
from paceline.caching.rollback import Rollback
from paceline.diffusion.engine import DiffusionEngine
from paceline.diffusion.families import FAMILIES
from paceline.diffusion.proposals import Proposer
from paceline.diffusion.schedules import choose_schedule
from paceline.diffusion.unmasking import Masking
from paceline.drafting.protocol import Drafter
from paceline.engine.compute_thread import compute_thread
from paceline.engine.request import Listener, Request
from paceline.errors import ModelError, OptionError
from paceline.native.diffusion import DiffusionContext
from paceline.native.header import ModelFiles
from paceline.native.model import Model
from paceline.options import RequestOptions
from paceline.sampling.feedback import Feedback, feedback_for

# Every pass reads the prompt and all the masks, so lengths that nobody asked for are short.
_CONTEXT, _REPLY = 2048, 256


class DiffusionRuntime(Runtime):
    _sampler = Proposer

    def _load(self, files: ModelFiles, drafters: Sequence[Drafter]) -> Loaded:
        options, self._family = self._options, FAMILIES[files.architecture]
        refuse_drafters("A diffusion model", options, drafters)
        if options.mmproj or options.mmproj_url or options.serves_embeddings:
            raise OptionError("A diffusion model can have no projector, and cannot embed.")
        model = open_weights(files, options, self._resources)
        size = options.ctx_size or max(_CONTEXT, options.ubatch_size)
        size = min(size, model.training_context or size)
        one_pass = options.model_copy(update={"batch_size": size, "ubatch_size": size})

        def make_context(model: Model) -> DiffusionContext:
            return DiffusionContext(model, one_pass, size, size)

        check_room(model, one_pass, make_context, "lower ctx_size")
        self._context = context = make_context(model)
        self._resources.callback(context.close)
        if context.mask_token is None:
            raise ModelError(f"{files.paths[0]} is a diffusion model, but has no mask token.")
        shifts = context.shifts_logits
        self._masking = Masking(
            context.mask_token, self._family.shifts_logits if shifts is None else shifts
        )
        if options.warmup:
            compute_thread.call(context.warm_up)
        return Loaded(context, Rollback(context), size, (), 0)

    def _start_engine(self) -> DiffusionEngine:
        self._check(self._intake.options({}))
        return DiffusionEngine(self._context, self._masking, self._family.schedule)

    def _request(
        self, prompt: Prompt | Messages, options: RequestOptions, listener: Listener, streams: bool
    ) -> Request:
        self._check(options)
        own = {
            "max_tokens": _REPLY if options.max_tokens < 0 else options.max_tokens,
            "logit_bias": (*options.logit_bias, (self._masking.token, -math.inf)),
            "context_shift": False,
        }
        return super()._request(prompt, options.model_copy(update=own), listener, streams)

    @property
    def embedder(self) -> Embedder:
        raise OptionError("A diffusion model cannot embed or rerank.")

    def _check(self, options: RequestOptions) -> None:
        choose_schedule(options, self._family.schedule)
        in_order = {
            options.constraint_name: True,
            "a tool_choice that requires a call": options.tool_choice not in ("auto", "none"),
            "reasoning_budget": options.reasoning_budget > 0,
            "mirostat or adaptive_p": type(feedback_for(options)) is not Feedback,
        }
        if name := next((name for name, is_given in in_order.items() if name and is_given), None):
            raise OptionError(
                f"A diffusion model does not write from left to right, so it cannot follow {name}."
            )
