"""What loading a text model will bring into memory, worked out before any weight is read."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from paceline.api.draft_models import draft_model_options, is_coarse
from paceline.api.heads import head_misfit, head_part
from paceline.api.lineup import Lineup, check_own_drafters, choose_drafters, optional_heads
from paceline.api.projectors import find_projector, projector_footprint
from paceline.drafting.protocol import Drafter
from paceline.errors import DrafterError, ModelError, OptionError
from paceline.models.fit import Fitter, Plan
from paceline.models.footprint import Footprint, combined, measure, without_weights
from paceline.models.simulation import DEFAULT_CONTEXT, Simulation, choose_kernels
from paceline.native.context import Context
from paceline.native.head import HeadContext
from paceline.native.header import ModelFiles
from paceline.native.model import Model
from paceline.native.rehearsal import Part, obstacle, rehearse
from paceline.options import LoadOptions
from paceline.options.speculation import MAX_DRAFT_TOKENS

logger = logging.getLogger(__name__)

_SNAPSHOTS = 3  # each takes as much memory as the recurrent state itself
_FEWEST_OUTPUTS = 64  # rows of logits; prompt logprobs take this many tokens in a forward pass
_TELLING_CHECKPOINTS = 3  # that a conversation has however short it is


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


class Blueprint(NamedTuple):
    files: ModelFiles
    lineup: Lineup
    projector: ModelFiles | None
    draft_room: int
    """The longest draft that fits a pass."""

    @classmethod
    def of(
        cls, files: ModelFiles, options: LoadOptions, extra_drafters: Sequence[Drafter] = ()
    ) -> "Blueprint":
        if files.is_head:
            raise ModelError(f"{files.paths[0]} is a trained head; give it as spec_draft_model.")
        lineup = choose_drafters(options, files)
        check_own_drafters(extra_drafters, lineup)
        draft_room = _draft_room(options) if lineup.names or extra_drafters else 0
        rehearse(files, options)
        projector = find_projector(files, options)
        _check_own_layers(lineup, files, options)
        plain = cls(files, lineup, projector, draft_room)
        for name, head in optional_heads(options, files, lineup):
            blueprint = plain._replace(lineup=Lineup(lineup.free, {name: head}, optional=name))
            if not (reason := _head_problem(blueprint, plain, options)):
                return blueprint
            logger.warning("The head %s is not used: %s.", head.paths[0].name, reason)
        return plain

    @property
    def uses_own_layers(self) -> bool:
        return self.lineup.files.get("draft-mtp") is self.files

    def context(self, model: Model, options: LoadOptions, cells: int) -> Context:
        snapshots = min(self.draft_room, options.spec_draft_n_max or _SNAPSHOTS)
        outputs = max(options.slots * (1 + self.draft_room), _FEWEST_OUTPUTS)
        return Context(model, options, cells, outputs, snapshots)

    def simulate(self, options: LoadOptions) -> Simulation:
        return _TextSimulation(self, options)


class _TextSimulation(Simulation):
    is_resizable = True

    def __init__(self, blueprint: Blueprint, options: LoadOptions) -> None:
        super().__init__(blueprint.files, options, mtp=blueprint.uses_own_layers)
        self._blueprint = blueprint
        self._heads: list[tuple[Model, LoadOptions]] = []
        self._draft_model: Model | None = None
        try:
            for name, files in blueprint.lineup.files.items():
                self._add_drafter(name, files)
        except BaseException:
            self.close()
            raise

    def _add_drafter(self, name: str, files: ModelFiles) -> None:
        target = Part(self.model.files, self.options)
        if name == "draft-simple":
            own = draft_model_options(self.options, DEFAULT_CONTEXT)
            rehearse(files, own)
            model = self._keep(Model(files, own, choose_kernels(files, own), simulate=True))
            self._draft_model = model
        elif files is target.files:
            self._heads.append((self.model, head_part(name, files, self.options).options))
            return
        elif obstacle(target, head=(part := head_part(name, files, self.options))):
            return  # the load will tell what is wrong with it
        else:
            own = part.options
            model = self._keep(Model(*part, self.kernels, simulate=True, mtp=True))
            self._heads.append((model, own))
        self.models.append(model)
        self.draft_options.append(own)

    @property
    def wanted_cells(self) -> int:
        options, trained = self.options, self.model.training_context or DEFAULT_CONTEXT
        if options.ctx_size is not None:
            return options.ctx_size or trained
        return (options.kv_unified_per_slot or 0) * options.slots or min(trained, DEFAULT_CONTEXT)

    def _measure(self, cells: int) -> Footprint:
        with closing(self._blueprint.context(self.model, self.options, cells)) as target:
            parts = [
                _of_generator(target),
                projector_footprint(self._blueprint.projector, self.options),
            ]
            parts += [self._of_head(*head, target) for head in self._heads]
        if model := self._draft_model:
            own = draft_model_options(
                target.options, min(cells, self.model.training_context or cells)
            )
            with closing(Context(model, own, own.ctx_size or 0, 2 * own.slots)) as context:
                parts.append(_of_generator(context, coarse=is_coarse(model.files, self.model, own)))
        return combined(parts)

    def _of_head(self, model: Model, options: LoadOptions, target: Context) -> Footprint:
        with closing(HeadContext(model, options, target)) as context:
            footprint = measure(context)
        return without_weights(footprint) if model is self.model else footprint

    def checkpoint_bytes(self, cells: int) -> int:
        """A checkpoint is one sequence's share of the memory that has a fixed size."""
        model, options = self.model, self.options
        if not (model.has_recurrent_state or model.sliding_window):
            return 0
        sizes = []
        for trial in (DEFAULT_CONTEXT, 2 * DEFAULT_CONTEXT):
            windowed = options.model_copy(update={"swa_full": False})
            with closing(Context(model, windowed, trial, 1)) as context:
                sizes.append(sum(usage.context for usage in measure(context).values()))
        each = max(0, 2 * sizes[0] - sizes[1]) // context.sequences
        spaced = cells // max(1, options.checkpoint_min_step)
        most = options.ctx_checkpoints * context.sequences
        return each * min(most, _TELLING_CHECKPOINTS * context.sequences + spaced)


def _of_generator(context: Context, *, coarse: bool = False) -> Footprint:
    if not context.can_generate:
        raise NoMemoryError(context.model.files)
    return measure(context, coarse=coarse)


def _check_own_layers(lineup: Lineup, files: ModelFiles, options: LoadOptions) -> None:
    """MTP layers that libllama cannot run leave the lineup, unless they were asked for by name."""
    if lineup.files.get("draft-mtp") is not files:
        return
    head = head_part("draft-mtp", files, options)
    head = Part(files, head.options.model_copy(update={"override_kv": options.override_kv}))
    if reason := obstacle(Part(files, options), ["mtp"], head):
        message = f"The MTP layers of {files.paths[0].name} cannot be used: {reason}."
        if "draft-mtp" in options.spec_type:
            raise DrafterError(message)
        logger.warning("%s", message)
        del lineup.files["draft-mtp"]


def _head_problem(with_head: Blueprint, without: Blueprint, options: LoadOptions) -> str | None:
    """Why a head that was found beside the target should be left out, if it should."""
    ((name, files),) = with_head.lineup.files.items()
    if reason := obstacle(Part(with_head.files, options), head=head_part(name, files, options)):
        return reason
    with closing(Fitter(with_head.simulate, options)) as fitter:
        plan = fitter.usual_plan()
        target, head = plan.simulation.models
        if reason := head_misfit(head, target):
            return reason
    if options.fit == "off":
        return None
    with closing(Fitter(without.simulate, options)) as fitter:
        is_free = plan.fits and _target_setup(plan) == _target_setup(fitter.usual_plan())
    return None if is_free else "there is not enough memory for it beside the model and its context"


def _target_setup(plan: Plan) -> tuple[object, ...]:
    """What a shortage of memory costs the target: context, layers on the GPU, or speed."""
    options = plan.simulation.options
    return plan.cells, options.gpu_layers, options.n_cpu_moe, options.repack, bool(plan.warning)


def _draft_room(options: LoadOptions) -> int:
    room = min(options.ubatch_size, options.batch_size // options.slots) - 1
    if room < 1:
        raise OptionError(
            "There is no room for a draft token: ubatch_size, and batch_size divided by parallel, "
            "must be at least 2 unless spec_type is none."
        )
    if room < options.draft_tokens:
        logger.warning("spec_draft_n_max is lowered to %d, to fit the batch sizes.", room)
    return min(room, MAX_DRAFT_TOKENS)
