"""Finding and downloading the draft head (MTP, DFlash or EAGLE-3) published beside a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from paceline.errors import ModelError, ResourceError
from paceline.hub.cache import RepoCache
from paceline.hub.file_names import HEAD_KINDS, HeadKind, bits_per_weight
from paceline.hub.folders import scan_folder
from paceline.hub.names import parse_name
from paceline.hub.resolve import is_offline, query_hub
from paceline.hub.selection import GgufVariant, list_variants, model_names
from paceline.hub.urls import UrlModel
from paceline.model_files import LocalFolder, ModelSource
from paceline.progress import shows_bars
from paceline.storage import explain_os_errors


@dataclass(frozen=True)
class HeadQuery:
    """Which trained draft heads to look for in a repository or folder."""

    target: Path
    """The target model's GGUF file, which may come from another repository or folder."""
    kinds: Sequence[HeadKind] = HEAD_KINDS
    tag: str | None = None
    """The quantization type to prefer, if not the target model's."""
    any_name: bool = False
    """Whether to accept a head whose name suggests another model, since the user asked for it."""
    required: bool = False
    """Whether the user asked for a head, so that it is worth waiting for the hub."""


def resolve_heads(
    name: str | os.PathLike[str],
    query: HeadQuery,
    *,
    hf_token: str | None = None,
    offline: bool = False,
    progress: bool | None = None,
) -> list[Path]:
    """Return the trained draft heads that a repository or folder has for a model, best first.

    The best one is downloaded if need be; the others are returned only if they are here already. If
    `name` is a single file, heads are looked for in its folder. A URL has none.
    """
    location, tag = parse_name(name)
    query = replace(query, tag=tag)
    if isinstance(location, UrlModel):
        return []
    with explain_os_errors(f"get a head from {os.fspath(name)}"):
        if isinstance(location, RepoCache):
            if not is_offline(offline):
                _update_cache(location, query, hf_token, progress=shows_bars(progress))
            return _cached_heads(location, query)
        if location.is_dir():
            return _local_heads(scan_folder(location), query)
        return _local_heads(scan_folder(location.parent, depth=0), query)


def _update_cache(cache: RepoCache, query: HeadQuery, token: str | None, *, progress: bool) -> None:
    """Download a repository's best draft head, unless its cached file list shows no need to."""
    # A model that another tool cached has no listing, so the hub is asked once.
    if cache.latest_listing() and not _lacks_best_head(cache, query):
        return
    is_optional = bool(_cached_heads(cache, query)) if query.required else any(cache.snapshots())
    try:
        revision = query_hub(cache, token, progress=progress, is_optional=is_optional)
        with cache.record_failure():
            fetch_best_head(revision, query)
    except (ModelError, ResourceError):
        if _lacks_best_head(cache, query) and not _cached_heads(cache, query):
            raise


def _lacks_best_head(cache: RepoCache, query: HeadQuery) -> bool:
    """Whether the best draft head in the repository's latest file list is not yet downloaded."""
    listing = cache.latest_listing()
    heads = _rank_heads(listing, query) if listing else []
    return bool(heads) and not any(each.has_local(heads[0].shards) for each in cache.snapshots())


def fetch_best_head(source: ModelSource, query: HeadQuery) -> None:
    if heads := _rank_heads(source, query):
        source.fetch(name for name in heads[0].shards if name in source.files)


def _cached_heads(cache: RepoCache, query: HeadQuery) -> list[Path]:
    paths = [path for snapshot in cache.snapshots() for path in _local_heads(snapshot, query)]
    return list(dict.fromkeys(paths))


def _local_heads(source: ModelSource, query: HeadQuery) -> list[Path]:
    heads = _rank_heads(source, query)
    return [source.folder / head.shards[0] for head in heads if source.has_local(head.shards)]


def _rank_heads(source: ModelSource, query: HeadQuery) -> list[GgufVariant]:
    """List the target model's draft heads in `source`, best first: by kind, name and precision."""
    variants = list_variants(source)
    models = [variant for variant in variants if variant.role == "model"]
    # The target's own entry, if it comes from this source.
    own = max(
        (model for model in models if _ends_with(query.target, model.shards[0])),
        key=lambda model: len(model.shards[0]),
        default=None,
    )
    target = own or GgufVariant([query.target.name], size=0)
    other_models = model_names(models) - {target.model_words}
    tag = (query.tag or target.tag).upper()

    def fits_target(head: GgufVariant) -> bool:
        words = head.model_words
        if words and words <= target.model_words:
            # A base model's head serves its fine-tunes, unless the base model is here too.
            return own is None or words not in other_models
        # In a folder, a head with another name may be left from a model that is gone.
        return not other_models and not (words and isinstance(source, LocalFolder))

    def rank(head: GgufVariant) -> tuple[int, int, bool, int]:
        return (
            query.kinds.index(head.head_kind),
            len(head.model_words - target.model_words),
            head.tag != tag,
            abs(bits_per_weight(head.tag) - bits_per_weight(tag)),
        )

    heads = [each for each in variants if each.role == "draft" and each.head_kind in query.kinds]
    return sorted((head for head in heads if query.any_name or fits_target(head)), key=rank)


def _ends_with(path: Path, name: str) -> bool:
    parts = PurePosixPath(name).parts
    return path.parts[-len(parts) :] == parts
