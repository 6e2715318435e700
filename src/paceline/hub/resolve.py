"""Resolving a model's name to its GGUF file: from the cache, or by downloading and converting."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.errors import DownloadError, ModelError, ModelNotFoundError, OptionError
from paceline.hub import selection
from paceline.hub.cache import RepoCache, RepoSnapshot
from paceline.hub.conversions import ConversionCache, convert_into_cache
from paceline.hub.folders import scan_folder
from paceline.hub.names import parse_name
from paceline.hub.urls import UrlModel
from paceline.model_files import ModelSource, require_all_shards, shard_names
from paceline.progress import shows_bars
from paceline.storage import explain_os_errors

if TYPE_CHECKING:
    from paceline.hub.client import HubRevision


@dataclass(frozen=True)
class ModelQuery:
    """Which model of a repository or folder the caller wants, and how it may be downloaded."""

    tag: str | None
    file: str | None = None  # an exact file name, in place of the tag
    draft: bool = False  # whether a draft file will do if there is no whole model
    progress: bool = False
    token: str | None = field(default=None, repr=False)
    offline: bool = False


def resolve_model(
    name: str | os.PathLike[str],
    *,
    hf_file: str | None = None,
    hf_token: str | None = None,
    offline: bool = False,
    progress: bool | None = None,
    draft: bool = False,
) -> Path:
    """Return the GGUF file of a model, downloading and converting it only if it is not cached.

    The arguments are those of `pull`, which also looks for a newer revision.
    """
    location, query = parse_query(name, hf_file, hf_token, offline, progress, draft=draft)
    if isinstance(location, UrlModel):
        return resolve_url(location, query, refresh=False)
    with explain_os_errors(f"get {os.fspath(name)}"):
        if isinstance(location, RepoCache):
            return _resolve_repo(location, query)
        return resolve_path(location, query)


def locate_model(name: str, *, hf_file: str | None = None) -> Path:
    """Return the GGUF file of a model that is ready, and neither download nor convert one."""
    location, query = parse_query(name, hf_file, None, offline=True, progress=False)
    with explain_os_errors(f"find {name}"):
        if isinstance(location, UrlModel):
            name, path = location.name, location.find_cached()
        elif isinstance(location, RepoCache):
            snapshots = list(location.snapshots())
            sources = [*snapshots, *(each.downloaded_only() for each in snapshots)]
            path = next(filter(None, (_find_local(each, query) for each in sources)), None)
        elif location.is_dir():
            path = _find_local(scan_folder(location), query)
        else:
            path = require_all_shards(location)
    if not path:
        raise ModelNotFoundError(f"{name} is not on this machine as GGUF; `paceline pull` gets it.")
    return path


def parse_query(
    name: str | os.PathLike[str],
    hf_file: str | None,
    hf_token: str | None,
    offline: bool,
    progress: bool | None,
    *,
    draft: bool = False,
) -> tuple[Path | RepoCache | UrlModel, ModelQuery]:
    """Parse a model's name into a path, hub repository or URL, and which of its files to get."""
    location, tag = parse_name(name)
    if tag and hf_file and tag.lower() not in hf_file.lower():
        raise OptionError(f"The tag :{tag} and hf_file {hf_file} name two different files.")
    query = ModelQuery(tag, hf_file, draft, shows_bars(progress), hf_token, is_offline(offline))
    return location, query


def is_offline(asked: bool) -> bool:
    """Whether the caller or the environment (HF_HUB_OFFLINE) forbids network requests."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return asked or value.upper() in ("1", "ON", "YES", "TRUE")


def not_cached_error(name: str) -> ModelNotFoundError:
    return ModelNotFoundError(
        f"{name} is not cached and offline mode is on; `paceline models` lists what is cached."
    )


def resolve_path(path: Path, query: ModelQuery) -> Path:
    return obtain_model(scan_folder(path), query) if path.is_dir() else require_all_shards(path)


def resolve_url(model: UrlModel, query: ModelQuery, *, refresh: bool) -> Path:
    with explain_os_errors(f"get {model.name}"):
        if (cached := model.find_cached()) and (query.offline or not refresh):
            return cached
        if query.offline:
            raise not_cached_error(model.name)
        return model.fetch(query.token, refresh=refresh, progress=query.progress)


def resolve_offline(cache: RepoCache, query: ModelQuery) -> Path:
    """Get a repository's model from the cached files alone, or raise ModelNotFoundError."""
    if path := _obtain_from_cache(cache, query):
        return path
    wanted = query.file or query.tag
    raise not_cached_error(f"{cache.repo}:{wanted}" if wanted else cache.repo)


def _resolve_repo(cache: RepoCache, query: ModelQuery) -> Path:
    for snapshot in cache.snapshots():
        if cached := find_in_snapshot(snapshot, query):
            return cached
    if query.offline:
        return resolve_offline(cache, query)

    # Some cached file may fit the query, although the hub might have offered a better one.
    has_fallback = any(_find_local(each.downloaded_only(), query) for each in cache.snapshots())
    try:
        revision = query_hub(cache, query.token, progress=query.progress, is_optional=has_fallback)
    except ModelError as error:
        may_use_cache = has_fallback or isinstance(error, DownloadError)
        if may_use_cache and (path := _obtain_from_cache(cache, query)):
            return path
        raise
    path = obtain_model(revision, query)
    cache.set_main(revision.commit)
    return path


def query_hub(
    cache: RepoCache, token: str | None, *, progress: bool, is_optional: bool = False
) -> "HubRevision":
    """Ask the hub for the newest revision of a repository.

    `is_optional` means that the cached model can start without the answer. Such a request gives up
    quickly, and is not repeated for an hour after it has failed.
    """
    if is_optional and cache.failed_recently():
        raise DownloadError(f"The hub failed recently; `paceline pull {cache.repo}` tries again.")

    from paceline.hub.client import fetch_latest_revision

    with cache.record_failure() if is_optional else nullcontext():
        return fetch_latest_revision(cache, token, progress=progress, quick=is_optional)


def find_in_snapshot(snapshot: RepoSnapshot, query: ModelQuery) -> Path | None:
    """Return the model's file in `snapshot`, if asking the hub would certainly select it too."""
    if not query.tag and not snapshot.has_listing and selection.list_variants(snapshot):
        # Another tool cached these files, and the repository may have one that we would prefer.
        query = replace(query, tag=selection.DEFAULT_TAGS[0])
    return _find_local(snapshot, query)


def _obtain_from_cache(cache: RepoCache, query: ModelQuery) -> Path | None:
    """Get a model offline, by converting cached weights or using another cached quantization."""
    for snapshot in cache.snapshots():
        with suppress(ModelNotFoundError):
            return obtain_model(snapshot, query)
        if selection.list_variants(snapshot):
            with suppress(ModelNotFoundError):
                return obtain_model(snapshot.downloaded_only(), query)
    return None


def _find_local(source: ModelSource, query: ModelQuery) -> Path | None:
    """Return the GGUF file for `query` in `source`, if it needs no download or conversion."""
    if query.file:
        shards = shard_names(query.file)
    elif offered := selection.list_candidates(source, draft=query.draft):
        selection.require_one_model(source, offered, query.tag)
        if not (variant := selection.find_by_tag(offered, query.tag)):
            return None
        shards = variant.shards
    else:
        return ConversionCache(source).find(query.tag)
    ready = all(name in source.files for name in shards) and source.has_local(shards)
    return source.folder / shards[0] if ready else None


def obtain_model(source: ModelSource, query: ModelQuery) -> Path:
    """Return the GGUF file for `query` in `source`, downloading and converting it as needed."""
    if ready := _find_local(source, query):
        return ready
    if query.file:
        return _fetch_shards(source, _shards_of_file(source, query.file))
    if offered := selection.list_candidates(source, draft=query.draft):
        return _fetch_shards(source, selection.require_by_tag(source, offered, query.tag).shards)
    if any(name.endswith(".safetensors") and "/" not in name for name in source.files):
        return convert_into_cache(source, query.tag, progress=query.progress)
    if others := selection.list_variants(source):
        raise ModelNotFoundError(
            f"{source.name} holds only draft, projector or imatrix files; to load one anyway, "
            f"name it with --hf-file: {_join_names(others)}."
        )
    raise ModelNotFoundError(
        f"{source.name} holds neither GGUF nor safetensors weights; name a GGUF file, "
        "or a repository that has one."
    )


def _shards_of_file(source: ModelSource, name: str) -> list[str]:
    if name not in source.files or not name.lower().endswith(".gguf"):
        others = _join_names(selection.list_variants(source)) or "none"
        raise ModelNotFoundError(f"{source.name} has no GGUF file {name}; it has {others}.")
    return shard_names(name)


def _fetch_shards(source: ModelSource, shards: list[str]) -> Path:
    for number, name in enumerate(shards, 1):
        if name not in source.files:
            raise ModelNotFoundError(
                f"Shard {number} of {len(shards)} is missing from {source.name}: {name}."
            )
    source.fetch(shards)
    return source.folder / shards[0]


def _join_names(variants: list[selection.GgufVariant]) -> str:
    return ", ".join(variant.shards[0] for variant in variants)
