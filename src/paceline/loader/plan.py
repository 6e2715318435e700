"""The plan of a text model's load, which is made before any weight is read."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from paceline.errors import DrafterError, ModelError, OptionError
from paceline.loader.draft_models import draft_model_options, should_requantize
from paceline.loader.drafter_plan import (
    DRAFT_MODEL,
    MTP,
    DrafterPlan,
    check_user_drafters,
    find_optional_heads,
    plan_drafters,
)
from paceline.loader.footprint import (
    Footprint,
    measure,
    sum_footprints,
    unused_snapshot_bytes,
    without_weights,
)
from paceline.loader.heads import find_head_mismatch, head_spec
from paceline.loader.memory_plan import MemoryPlan, MemoryPlanner
from paceline.loader.projectors import find_projector, projector_footprint
from paceline.loader.simulation import DEFAULT_CONTEXT, Simulation, choose_kernels
from paceline.native.context import Context
from paceline.native.head import HeadContext
from paceline.native.header import ModelFiles, ModelKind
from paceline.native.host import total_memory
from paceline.native.model import Model
from paceline.native.preflight import ModelSpec, preflight, preflight_error
from paceline.options import LoadOptions
from paceline.options.speculation import MAX_DRAFT_TOKENS
from paceline.speculative.protocol import Drafter

logger = logging.getLogger(__name__)

# Most recurrent models keep a snapshot of their state for each draft token, and each costs as much
# memory and copying as the state itself. Three is llama.cpp's default draft length.
_COPIED_SNAPSHOTS = 3
_MIN_LOGIT_ROWS = 64  # Prompt logprobs are computed this many tokens at a time.
_MIN_CHECKPOINTS = 3  # that even a short conversation has, at message boundaries or near its end


class LoadPlan(NamedTuple):
    """What loading a text model will open: the target's files, its drafters and its projector."""

    files: ModelFiles
    drafters: DrafterPlan
    projector: ModelFiles | None
    max_draft_tokens: int
    """The longest draft that fits a batch, or 0 if there is no drafter."""

    @classmethod
    def build(
        cls, files: ModelFiles, options: LoadOptions, user_drafters: Sequence[Drafter] = ()
    ) -> "LoadPlan":
        """Find or download the drafters and projector that `options` ask for, and check them."""
        if files.is_head:
            raise ModelError(f"{files.paths[0]} is a trained head; give it as spec_draft_model.")
        _require_text_model(files)
        drafters = plan_drafters(options, files)
        if DRAFT_MODEL in drafters.files:
            _require_text_model(drafters.files[DRAFT_MODEL])
        check_user_drafters(user_drafters, drafters)
        max_draft_tokens = _max_draft_tokens(options) if drafters.names or user_drafters else 0
        preflight(files, options)
        projector = find_projector(files, options)
        _drop_unusable_mtp_layers(drafters, files, options)
        plan = cls(files, drafters, projector, max_draft_tokens)
        for name, head in find_optional_heads(options, files, drafters):
            with_head = plan._replace(drafters=drafters._replace(files={name: head}, optional=name))
            if not (reason := _find_reason_against_head(with_head, plan, options)):
                return with_head
            logger.warning("The head %s is not used: %s.", head.paths[0].name, reason)
        return plan

    @property
    def uses_own_mtp_layers(self) -> bool:
        return self.drafters.files.get(MTP) is self.files

    def create_context(self, model: Model, options: LoadOptions, ctx_size: int) -> Context:
        """Create the target's context, with the logits and snapshots that its drafts need."""
        wanted = options.spec_draft_n_max or _default_snapshots(model, options)
        snapshots = min(self.max_draft_tokens, wanted)
        logit_rows = max(options.slots * (1 + self.max_draft_tokens), _MIN_LOGIT_ROWS)
        return Context(model, options, ctx_size, logit_rows, snapshots)

    def simulate(self, options: LoadOptions) -> Simulation:
        return _TextSimulation(self, options)


class _TextSimulation(Simulation):
    """A simulated load of a text model, together with its drafters and its projector."""

    is_resizable = True

    def __init__(self, plan: LoadPlan, options: LoadOptions) -> None:
        super().__init__(plan.files, options, mtp=plan.uses_own_mtp_layers)
        self._plan = plan
        self._heads: list[tuple[Model, LoadOptions]] = []
        self._draft_model: Model | None = None
        try:
            for name, files in plan.drafters.files.items():
                if name == DRAFT_MODEL:
                    self._add_draft_model(files)
                else:
                    self._add_head(head_spec(name, files, options))
        except BaseException:
            self.close()
            raise

    def _add_draft_model(self, files: ModelFiles) -> None:
        options = draft_model_options(self.options, DEFAULT_CONTEXT)
        preflight(files, options)
        self._draft_model = self._simulate_model(files, options, choose_kernels(files, options))
        self.draft_options.append(options)

    def _add_head(self, head: ModelSpec) -> None:
        if head.files is self.model.files:
            self._heads.append((self.model, head.options))
        # A head that fails its preflight is left out here. The real load says what is wrong.
        elif not preflight_error(ModelSpec(self.model.files, self.options), head=head):
            self._heads.append((self._simulate_model(*head, self.kernels, mtp=True), head.options))
            self.draft_options.append(head.options)

    @property
    def wanted_ctx_size(self) -> int:
        options, trained = self.options, self.model.training_context or DEFAULT_CONTEXT
        if options.ctx_size is not None:
            return options.ctx_size or trained
        if options.kv_unified_per_slot:
            return options.kv_unified_per_slot * options.slots
        return min(trained, DEFAULT_CONTEXT)

    def _measure(self, ctx_size: int) -> Footprint:
        with closing(self._plan.create_context(self.model, self.options, ctx_size)) as target:
            parts = [measure(target), projector_footprint(self._plan.projector, self.options)]
            for model, options in self._heads:
                with closing(HeadContext(model, options, target)) as context:
                    head = measure(context)
                parts.append(without_weights(head) if model is self.model else head)
        if self._draft_model:
            parts.append(self._measure_draft_model(self._draft_model, target.options, ctx_size))
        return sum_footprints(parts)

    def _measure_draft_model(self, model: Model, target: LoadOptions, ctx_size: int) -> Footprint:
        options = draft_model_options(
            target, min(ctx_size, self.model.training_context or ctx_size)
        )
        size, outputs = options.ctx_size or 0, 2 * options.slots
        with closing(Context(model, options, size, outputs, is_drafter=True)) as context:
            return measure(context, requantized=should_requantize(model.files, self.model, options))

    def checkpoint_bytes(self, ctx_size: int) -> int:
        model, options = self.model, self.options
        if not (model.has_recurrent_state or model.sliding_window):
            return 0
        # A checkpoint is one sequence's share of the memory that does not grow with the context.
        # Two context sizes are enough to separate that part.
        windowed, sizes = options.model_copy(update={"swa_full": False}), []
        for trial_size in (DEFAULT_CONTEXT, 2 * DEFAULT_CONTEXT):
            with closing(Context(model, windowed, trial_size, 1)) as context:
                sizes.append(sum(usage.context for usage in measure(context).values()))
        bytes_each = max(0, 2 * sizes[0] - sizes[1]) // context.sequences
        at_intervals = ctx_size // max(1, options.checkpoint_min_step)
        count = _MIN_CHECKPOINTS * context.sequences + at_intervals
        return bytes_each * min(count, options.ctx_checkpoints * context.sequences)


def _default_snapshots(model: Model, options: LoadOptions) -> int:
    """Choose how many draft tokens a recurrent model can roll back, if no option says."""
    if not (unused := unused_snapshot_bytes(model)):
        return _COPIED_SNAPSHOTS
    # Most of such a snapshot is only address space, of which Linux refuses more than it has memory.
    # The rest is about a tenth as large, and so stays under 3% of memory.
    affordable = total_memory() // 4 // (unused * options.slots)
    return min(options.draft_tokens, max(affordable, _COPIED_SNAPSHOTS))


def _require_text_model(files: ModelFiles) -> None:
    if files.kind is not ModelKind.TEXT:
        raise ModelError(
            f"{files.paths[0]} is an embedding or diffusion model ({files.architecture}), which "
            "cannot continue a text."
        )


def _drop_unusable_mtp_layers(plan: DrafterPlan, files: ModelFiles, options: LoadOptions) -> None:
    """Take the model's own MTP layers out of the plan if libllama cannot run them.

    If `spec_type` asks for them by name, that is an error instead.
    """
    if plan.files.get(MTP) is not files:
        return
    head_options = head_spec(MTP, files, options).options
    head = ModelSpec(files, head_options.model_copy(update={"override_kv": options.override_kv}))
    if reason := preflight_error(ModelSpec(files, options), ["mtp"], head):
        message = f"The MTP layers of {files.paths[0].name} cannot be used: {reason}."
        if MTP in options.spec_type:
            raise DrafterError(message)
        logger.warning("%s", message)
        del plan.files[MTP]


def _find_reason_against_head(
    with_head: LoadPlan, without_head: LoadPlan, options: LoadOptions
) -> str | None:
    """Say why a head that was found beside the target should be left out, or return None."""
    ((name, files),) = with_head.drafters.files.items()
    target_spec = ModelSpec(with_head.files, options)
    if reason := preflight_error(target_spec, head=head_spec(name, files, options)):
        return reason
    with closing(MemoryPlanner(with_head.simulate, options)) as planner:
        memory = planner.plan_without_growth()
        target, head = memory.simulation.models
        if reason := find_head_mismatch(head, target):
            return reason
    if options.fit == "off":
        return None
    with closing(MemoryPlanner(without_head.simulate, options)) as planner:
        if memory.fits and _target_settings(memory) == _target_settings(
            planner.plan_without_growth()
        ):
            return None
    return "there is not enough memory for it beside the model and its context"


def _target_settings(plan: MemoryPlan) -> tuple[object, ...]:
    """The target's settings that a shortage of memory changes: context size, placement, paging."""
    options = plan.simulation.options
    return plan.ctx_size, options.gpu_layers, options.n_cpu_moe, options.repack, bool(plan.warning)


def _max_draft_tokens(options: LoadOptions) -> int:
    room = min(options.ubatch_size, options.batch_size // options.slots) - 1
    if room < 1:
        raise OptionError(
            "There is no room for a draft token: ubatch_size, and batch_size divided by parallel, "
            "must be at least 2 unless spec_type is none."
        )
    if room < options.draft_tokens:
        logger.warning("spec_draft_n_max is lowered to %d, to fit the batch sizes.", room)
    return min(room, MAX_DRAFT_TOKENS)
