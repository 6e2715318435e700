"""Which drafters the options and the files call for."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from paceline.drafting.protocol import Drafter
from paceline.errors import DrafterError, OptionError
from paceline.models import resolve_model, split_paths
from paceline.native.header import ModelFiles, read_headers
from paceline.options import LoadOptions
from paceline.options.speculation import DFLASH_FAMILY, FREE_DRAFTERS, meant_by

logger = logging.getLogger(__name__)

_DFLASH_MARKS = {  # a tensor by which libllama tells each from plain DFlash, in its order
    "markov_w1.": "draft-dspark",
    "selector_hidden.": "draft-dflash2",
    "lilicorr.": "draft-lilicorr",
}


class Lineup(NamedTuple):
    free: list[str]
    files: dict[str, ModelFiles]
    """For each drafter that has weights, the files that hold them: the target's, or its own."""

    @property
    def names(self) -> list[str]:
        return [*self.free, *self.files]


def choose_drafters(options: LoadOptions, target: ModelFiles) -> Lineup:
    asked = set(options.spec_type) - {"none"}
    is_auto = "auto" in asked
    files = {}
    if target.has_mtp_layers and (is_auto or "draft-mtp" in asked):
        files["draft-mtp"] = target
    if asked.difference(FREE_DRAFTERS) and options.draft_source is not None:
        draft = _find_draft(options)
        kind = _kind(draft, asked)
        if is_auto or any(kind in meant_by(name) for name in asked):
            files[kind] = draft
        else:
            logger.warning("The draft file is not used, since spec_type leaves out %s.", kind)
            asked -= set(DFLASH_FAMILY) if kind in DFLASH_FAMILY else set()
        for name in sorted(asked - {"auto", "draft-mtp", *FREE_DRAFTERS}):
            if kind not in meant_by(name):
                raise DrafterError(f"{draft.paths[0]} is a file for {kind}, not for {name}.")
    elif asked and not is_auto and options.draft_source:
        logger.warning("The draft model is not used, since spec_type leaves it out.")
    if "draft-mtp" in asked and "draft-mtp" not in files:
        raise DrafterError(
            f"{target.paths[0].name} has no MTP layers for draft-mtp; if they are in a file of "
            "their own, give that as spec_draft_model."
        )
    return Lineup([name for name in FREE_DRAFTERS if is_auto or name in asked], files)


def check_own_drafters(drafters: Sequence[Drafter], lineup: Lineup) -> None:
    taken = {"auto", "none", *lineup.names}
    for drafter in drafters:
        if not isinstance(drafter, Drafter):
            raise OptionError(f"{drafter!r} is not an instance of paceline.Drafter.")
        if drafter.name in taken:
            raise OptionError(f"A drafter cannot be named {drafter.name!r}: that name is taken.")
        taken.add(drafter.name)


def _find_draft(options: LoadOptions) -> ModelFiles:
    assert options.draft_source is not None
    first = resolve_model(
        options.draft_source, hf_token=options.hf_token, offline=options.offline, draft=True
    )
    return read_headers(split_paths(first))


def _kind(draft: ModelFiles, asked: set[str]) -> str:
    if draft.architecture == "eagle3":
        return "draft-eagle3"
    if draft.architecture == "dflash":
        kinds = (kind for mark, kind in _DFLASH_MARKS.items() if draft.find(mark))
        if (kind := next(kinds, "draft-dflash")) not in DFLASH_FAMILY:
            raise DrafterError(f"{draft.paths[0]} is a {kind} head, which is not supported.")
        return kind
    # A whole model drafts as itself, unless only its MTP layers are asked for.
    lends_layers = draft.has_mtp_layers and asked - set(FREE_DRAFTERS) == {"draft-mtp"}
    return "draft-mtp" if draft.is_head or lends_layers else "draft-simple"
