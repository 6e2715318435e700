"""From load options to a target and its drafters, ready to run."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paceline.caching.rollback import Rollback, choose_rollback
from paceline.drafting.forced import Forced
from paceline.drafting.lookup import Lookup
from paceline.drafting.protocol import Drafter
from paceline.drafting.recycle import Recycle
from paceline.drafting.simple import DraftModel, check_vocabularies
from paceline.engine.compute_thread import compute_thread
from paceline.errors import DrafterError, OptionError
from paceline.models import resolve_model, split_paths
from paceline.models.fit import fit
from paceline.native.context import Context
from paceline.native.devices import unusable_gpu_advice
from paceline.native.header import ModelFiles, read_headers
from paceline.native.model import Model
from paceline.native.rehearsal import rehearse
from paceline.options import LoadOptions
from paceline.options.speculation import DRAFTERS, MAX_DRAFT_TOKENS

logger = logging.getLogger(__name__)

_SNAPSHOTS = 3  # each takes as much memory as the recurrent state itself
_TRAINED_HEADS = ("eagle3", "dflash", "gemma4-assistant")
# Options that describe the target's file or tensors, and mean nothing for a draft model.
_TARGET_ONLY = (
    "override_kv",
    "override_tensor",
    "cache_type_k",
    "cache_type_v",
    "rope_scaling",
    "rope_scale",
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_orig_ctx",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_slow",
    "yarn_beta_fast",
    "kv_unified",
)


@dataclass(frozen=True)
class Loaded:
    context: Context
    rollback: Rollback
    ctx_size: int
    """The most tokens that one request may have."""
    drafters: Sequence[Drafter]
    draft_room: int
    """The longest draft that fits a pass."""


def load(options: LoadOptions, extra_drafters: Sequence[Drafter], resources: ExitStack) -> Loaded:
    """Everything that has to be closed is put on `resources`."""
    if not options.device and options.gpu_layers != 0 and (advice := unusable_gpu_advice()):
        logger.warning(advice)
    names = _drafter_names(options, extra_drafters)
    draft_room = _draft_room(options) if names or extra_drafters else 0
    files = _find_target(options)
    draft_files = _find_draft(options) if "draft-simple" in names else None

    reserved = 2 * draft_files.weight_bytes if draft_files else 0
    outputs = options.slots * (1 + draft_room)
    snapshots = min(draft_room, options.spec_draft_n_max or _SNAPSHOTS)
    context, cells = _open(files, options, outputs, reserved, resources, snapshots=snapshots)
    ctx_size = _request_size(context, options, cells)
    rollback = compute_thread.call(lambda: choose_rollback(context, drafts=draft_room > 0))
    if draft_room and not rollback.draft_room(1):
        logger.warning(
            "Decoding without speculation: a %s model's recurrent state cannot be rolled back.",
            files.architecture,
        )
        return Loaded(context, rollback, ctx_size, (), 0)

    drafters: list[Drafter] = [
        drafter for drafter in (Forced(), Lookup(), Recycle()) if drafter.name in names
    ]
    drafters += extra_drafters
    if draft_files:
        drafters += _open_draft_model(draft_files, options, context, ctx_size, resources)
    return Loaded(context, rollback, ctx_size, drafters, draft_room)


def _drafter_names(options: LoadOptions, extra: Sequence[Drafter]) -> set[str]:
    names = set(options.spec_type) - {"auto", "none"}
    if "auto" in options.spec_type:
        names |= set(DRAFTERS) - ({"draft-simple"} if options.draft_source is None else set())
    elif names and options.draft_source and "draft-simple" not in names:
        logger.warning("The draft model is not used, since spec_type leaves out draft-simple.")
    taken = {"auto", "none", *names}
    for drafter in extra:
        if not isinstance(drafter, Drafter):
            raise OptionError(f"{drafter!r} is not an instance of paceline.Drafter.")
        if drafter.name in taken:
            raise OptionError(f"A drafter cannot be named {drafter.name!r}: that name is taken.")
        taken.add(drafter.name)
    return names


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


def _find_target(options: LoadOptions) -> ModelFiles:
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


def _find_draft(options: LoadOptions) -> ModelFiles:
    assert options.draft_source is not None
    first = resolve_model(
        options.draft_source, hf_token=options.hf_token, offline=options.offline, draft=True
    )
    files = read_headers(split_paths(first))
    if files.architecture in _TRAINED_HEADS:
        raise DrafterError(
            f"{first} is a trained {files.architecture} head, which is not supported; "
            "use a small model with the target's vocabulary."
        )
    return files


def _open(
    files: ModelFiles,
    options: LoadOptions,
    outputs: int,
    reserved: int,
    resources: ExitStack,
    *,
    coarse: bool = False,
    snapshots: int = 0,
) -> tuple[Context, int]:
    rehearse(files, options)
    plan = fit(files, options, outputs, reserved, snapshots)
    model = Model(files, options, plan.kernels, coarse=coarse)
    resources.callback(model.close)
    context = Context(model, options, plan.cells, outputs, snapshots)
    resources.callback(context.close)
    if options.warmup:
        compute_thread.call(context.warm_up)
    return context, plan.cells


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


def _open_draft_model(
    files: ModelFiles, options: LoadOptions, target: Context, ctx_size: int, resources: ExitStack
) -> list[Drafter]:
    window = min(options.spec_draft_ctx_size, max(ctx_size + MAX_DRAFT_TOKENS, 256))
    defaults = {name: LoadOptions.model_fields[name].default for name in _TARGET_ONLY}
    sizes = {"ctx_size": window * target.sequences, "parallel": target.sequences}
    options = options.model_copy(update=defaults | sizes)
    # Rounding adds little to a much smaller model's errors. Fixed chains stay llama.cpp's.
    parameters = sum(tensor.elements for tensor in files.tensors)
    coarse = options.spec_adaptive and 2 * parameters < target.model.parameters
    with ExitStack() as own:
        context, _ = _open(files, options, target.sequences, 0, own, coarse=coarse)
        model = context.model
        if model.has_encoder or target.model.has_encoder:
            raise DrafterError("An encoder-decoder model cannot have or be a draft model.")
        check_vocabularies(target.model.vocabulary, model.vocabulary)
        rollback = compute_thread.call(lambda: choose_rollback(context, drafts=True))
        if not rollback.draft_room(1):
            logger.warning(
                "The draft model is not used: its recurrent state cannot be rolled back."
            )
            return []
        resources.push(own.pop_all())
    window = min(window, max(model.training_context, 256))
    return [DraftModel(context, rollback, window, target.model.vocabulary)]
