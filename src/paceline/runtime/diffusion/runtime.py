"""The runtime of a diffusion model, which generates a reply by unmasking its tokens."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from paceline.engine.request import Listener, Request
from paceline.errors import ModelError, OptionError
from paceline.inputs.processor import InputProcessor
from paceline.inputs.prompts import AnyPrompt
from paceline.kv_cache.rollback import Rollback
from paceline.loader.footprint import Footprint, measure
from paceline.loader.load import LoadedModel, refuse_drafters
from paceline.loader.memory_plan import plan_memory
from paceline.loader.open import open_weights, warm_up
from paceline.loader.simulation import Simulation
from paceline.native.diffusion import DiffusionContext
from paceline.native.header import ModelFiles
from paceline.native.model import Model
from paceline.native.preflight import preflight
from paceline.options import LoadOptions, RequestOptions
from paceline.runtime.base import Runtime
from paceline.runtime.diffusion.engine import DiffusionEngine
from paceline.runtime.diffusion.sampler import DiffusionSampler
from paceline.runtime.diffusion.schedules import DIFFUSION_FAMILIES, choose_schedule
from paceline.runtime.diffusion.unmasking import Masking
from paceline.runtime.embedding.embedder import Embedder
from paceline.sampling.stateful import stateful_sampler_for
from paceline.speculative.protocol import Drafter

# Every forward pass computes the prompt and the whole reply, so the defaults for both are short.
_DEFAULT_CONTEXT, _DEFAULT_REPLY_TOKENS = 2048, 256


class DiffusionRuntime(Runtime):
    """The runtime of a diffusion model such as LLaDA or Dream, without a KV cache or drafters."""

    @staticmethod
    def simulator(files: ModelFiles, options: LoadOptions) -> Callable[[LoadOptions], Simulation]:
        preflight(files, options)
        return partial(_DiffusionSimulation, files)

    def _load(self, files: ModelFiles, drafters: Sequence[Drafter]) -> LoadedModel:
        options, self._family = self._options, DIFFUSION_FAMILIES[files.architecture]
        refuse_drafters("A diffusion model", options, drafters)
        if options.mmproj or options.mmproj_url or options.serves_embeddings:
            raise OptionError("A diffusion model can have no projector, and cannot embed.")
        plan = plan_memory(self.simulator(files, options), options)
        model = open_weights(plan, self._resources)
        self._context = context = _create_context(model, plan.simulation.options, plan.ctx_size)
        warm_up(context, self._resources)
        if context.mask_token is None:
            raise ModelError(f"{files.paths[0]} is a diffusion model, but has no mask token.")
        shifts = context.shifts_logits
        self._masking = Masking(
            context.mask_token, self._family.shifts_logits if shifts is None else shifts
        )
        return LoadedModel(context, Rollback(context), plan.ctx_size)

    def _create_input_processor(
        self, defaults: RequestOptions, template: str | None
    ) -> InputProcessor:
        processor = _DiffusionInputProcessor(self._loaded, self._options, defaults, template)
        processor.mask_token = self._masking.token
        return processor

    def _create_engine(self) -> DiffusionEngine:
        return DiffusionEngine(self._context, self._masking, self._family.schedule)

    @property
    def embedder(self) -> Embedder:
        raise OptionError("A diffusion model cannot embed or rerank.")


class _DiffusionInputProcessor(InputProcessor):
    """Refuses the options that need left-to-right decoding, and bans sampling the mask token."""

    sampler_class = DiffusionSampler
    mask_token: int

    def check_defaults(self) -> None:
        super().check_defaults()
        self._check_options(self.options({}))

    def request(
        self,
        prompt: AnyPrompt,
        options: RequestOptions,
        listener: Listener,
        *,
        streams: bool,
        tenant: str,
    ) -> Request:
        self._check_options(options)
        changes = {
            "max_tokens": _DEFAULT_REPLY_TOKENS if options.max_tokens < 0 else options.max_tokens,
            "logit_bias": (*options.logit_bias, (self.mask_token, -math.inf)),
            "context_shift": False,
        }
        options = options.model_copy(update=changes)
        return super().request(prompt, options, listener, streams=streams, tenant=tenant)

    def _check_options(self, options: RequestOptions) -> None:
        choose_schedule(options, DIFFUSION_FAMILIES[self._model.files.architecture].schedule)
        unsupported = {
            options.constraint_name: bool(options.constraint_name),
            "a tool_choice that requires a call": options.tool_choice not in ("auto", "none"),
            "prompt_logprobs": options.prompt_logprobs,
            "reasoning_budget": options.reasoning_budget > 0,
            "mirostat or adaptive_p": stateful_sampler_for(options) is not None,
        }
        for name, is_given in unsupported.items():
            if is_given:
                raise OptionError(
                    "A diffusion model does not write from left to right, so it cannot follow "
                    f"{name}."
                )


class _DiffusionSimulation(Simulation):
    is_resizable = True

    @property
    def wanted_ctx_size(self) -> int:
        size = self.options.ctx_size or max(_DEFAULT_CONTEXT, self.options.ubatch_size)
        return min(size, self.model.training_context or size)

    def _measure(self, ctx_size: int) -> Footprint:
        with closing(_create_context(self.model, self.options, ctx_size)) as context:
            return measure(context)


def _create_context(model: Model, options: LoadOptions, size: int) -> DiffusionContext:
    """Create a context that takes a whole prompt and reply in one forward pass."""
    changes = {"batch_size": size, "ubatch_size": size, "parallel": min(options.slots, size)}
    return DiffusionContext(model, options.model_copy(update=changes), size, size)
