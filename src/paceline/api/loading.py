"""From load options to a target and its drafters, ready to run."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paceline.api.draft_models import open_draft_model
from paceline.api.heads import head_part, open_head
from paceline.api.lineup import Lineup, check_own_drafters, choose_drafters
from paceline.api.media import MediaReader, find_projector, open_projector
from paceline.api.opening import open_model
from paceline.api.taps import switch_on
from paceline.caching.rollback import Rollback, choose_rollback
from paceline.drafting.forced import Forced
from paceline.drafting.lookup import Lookup
from paceline.drafting.protocol import Drafter
from paceline.drafting.recycle import Recycle
from paceline.engine.compute_thread import compute_thread
from paceline.errors import DrafterError, ModelError, OptionError
from paceline.models import resolve_model, split_paths
from paceline.native.context import Context
from paceline.native.devices import unusable_gpu_advice
from paceline.native.header import ModelFiles, read_headers
from paceline.native.hidden import check_taps
from paceline.native.rehearsal import Part, obstacle, rehearse
from paceline.options import LoadOptions
from paceline.options.speculation import MAX_DRAFT_TOKENS

logger = logging.getLogger(__name__)

_SNAPSHOTS = 3  # each takes as much memory as the recurrent state itself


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
    if files.is_head:
        raise ModelError(f"{files.paths[0]} is a trained head; give it as spec_draft_model.")
    lineup = choose_drafters(options, files)
    check_own_drafters(extra_drafters, lineup)
    draft_room = _draft_room(options) if lineup.names or extra_drafters else 0
    rehearse(files, options)
    projector = find_projector(files, options)
    mtp = _can_use_own_layers(lineup, files, options)

    outputs = options.slots * (1 + draft_room)
    snapshots = min(draft_room, options.spec_draft_n_max or _SNAPSHOTS)
    reserve = lineup.reserve(files)
    if projector:  # its weights, and about as much again to compute in
        reserve = reserve._replace(fixed=reserve.fixed + 2 * projector.weight_bytes)
    context, cells = open_model(
        files, options, outputs, reserve, resources, mtp=mtp, snapshots=snapshots
    )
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
            drafters.append(open_head(name, own_files, context, longest, resources))
        elif draft_model := open_draft_model(own_files, context, ctx_size, resources):
            drafters.append(draft_model)
    return Loaded(context, rollback, ctx_size, drafters, draft_room, media)


def refuse_drafters(subject: str, options: LoadOptions, drafters: Sequence[Drafter]) -> None:
    if drafters or options.spec_draft_model or options.spec_draft_hf:
        raise DrafterError(f"{subject} does not decode token by token, so it takes no drafter.")


def _can_use_own_layers(lineup: Lineup, files: ModelFiles, options: LoadOptions) -> bool:
    """MTP layers that libllama cannot run leave the lineup, unless they were asked for by name."""
    if lineup.files.get("draft-mtp") is not files:
        return False
    head = head_part("draft-mtp", files, options)
    head = Part(files, head.options.model_copy(update={"override_kv": options.override_kv}))
    if reason := obstacle(Part(files, options), ["mtp"], head):
        message = f"The MTP layers of {files.paths[0].name} cannot be used: {reason}."
        if "draft-mtp" in options.spec_type:
            raise DrafterError(message)
        logger.warning("%s", message)
        del lineup.files["draft-mtp"]
    return not reason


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
            "A request may use %d tokens of context, as the model was trained to.", trained
        )
        return int(trained)
    return size
