"""From load options to a target and its drafters, ready to run."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paceline.api.blueprint import Blueprint
from paceline.api.draft_models import open_draft_model
from paceline.api.heads import open_head
from paceline.api.media import MediaReader
from paceline.api.opening import open_weights, warmed_up
from paceline.api.projectors import open_projector
from paceline.api.taps import switch_on
from paceline.caching.rollback import Rollback, choose_rollback
from paceline.drafting.forced import Forced
from paceline.drafting.lookup import Lookup
from paceline.drafting.protocol import Drafter
from paceline.drafting.recycle import Recycle
from paceline.engine.compute_thread import compute_thread
from paceline.errors import DrafterError, ModelError, OptionError, ResourceError
from paceline.models import resolve_model, split_paths
from paceline.models.fit import settle
from paceline.native.context import Context
from paceline.native.devices import unusable_gpu_advice
from paceline.native.header import ModelFiles, read_headers
from paceline.native.hidden import check_taps
from paceline.options import LoadOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    context: Context
    rollback: Rollback
    ctx_size: int
    """The most tokens that one request may have."""
    drafters: Sequence[Drafter]
    draft_room: int
    """The longest draft that fits a pass."""
    media: MediaReader | None = None


def load(
    files: ModelFiles, options: LoadOptions, extra_drafters: Sequence[Drafter], resources: ExitStack
) -> Loaded:
    """Everything that has to be closed is put on `resources`."""
    blueprint = Blueprint.of(files, options, extra_drafters)
    _, lineup, projector, draft_room = blueprint
    plan = settle(blueprint.simulate, options)
    options, cells = plan.simulation.options, plan.cells
    model = open_weights(plan, resources, mtp=blueprint.uses_own_layers)
    context = warmed_up(blueprint.context(model, options, cells), resources)
    media = open_projector(projector, context, resources) if projector else None
    ctx_size = _request_size(context, options, cells)
    rollback = compute_thread.call(lambda: choose_rollback(context, drafts=draft_room > 0))
    if draft_room and not rollback.draft_room(1):
        logger.warning(
            "Decoding without speculation: a %s model's recurrent state cannot be rolled back.",
            files.architecture,
        )
        return Loaded(context, rollback, ctx_size, (), 0, media)

    drafters: list[Drafter] = [Forced(), Lookup(), Recycle()]
    drafters = [drafter for drafter in drafters if drafter.name in lineup.free]
    for drafter in extra_drafters:
        if reason := switch_on(context, check_taps(drafter.hidden_layers, context.model)):
            raise DrafterError(f"{drafter.name} cannot have its hidden states: {reason}.")
        drafters.append(drafter)
    for name, own_files in lineup.files.items():
        if name != "draft-simple":
            longest = min(draft_room, rollback.draft_room(1))
            try:
                drafters.append(open_head(name, own_files, context, longest, resources))
            except (ModelError, ResourceError) as error:
                if name != lineup.optional:
                    raise
                logger.warning("Decoding without the model's trained head. %s", error)
        elif draft_model := open_draft_model(own_files, context, ctx_size, resources):
            drafters.append(draft_model)
    return Loaded(context, rollback, ctx_size, drafters, draft_room, media)


def refuse_drafters(subject: str, options: LoadOptions, drafters: Sequence[Drafter]) -> None:
    if drafters or options.spec_draft_model or options.spec_draft_hf:
        raise DrafterError(f"{subject} does not decode token by token, so it takes no drafter.")


def find_target(options: LoadOptions) -> ModelFiles:
    if not options.device and options.gpu_layers != 0 and (advice := unusable_gpu_advice()):
        logger.warning(advice)
    if not options.shard:
        first = resolve_model(
            options.source,
            hf_file=options.hf_file,
            hf_token=options.hf_token,
            offline=options.offline,
        )
        return read_headers(split_paths(first))
    given = [Path(options.source), *options.shard]
    elsewhere = {path.name: path for path in given}
    parts = [elsewhere.get(path.name, path) for path in split_paths(given[0])]
    return read_headers(list(dict.fromkeys([*parts, *given])))


def _request_size(context: Context, options: LoadOptions, cells: int) -> int:
    size = cells if options.kv_unified else cells // context.sequences
    size = min(size, options.kv_unified_per_slot or size)
    if size < 2:
        raise OptionError(
            f"A ctx_size of {cells} leaves a request no room for a prompt and a reply."
        )
    trained = context.model.training_context / min(options.frequency_scale or 1, 1)
    if 0 < trained < size:
        logger.warning(
            "A request may use %d tokens of context, as the model was trained to; "
            "rope_scale stretches that.",
            trained,
        )
        return int(trained)
    return size
