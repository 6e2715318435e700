"""Listing the models that are on this machine."""

from collections.abc import Iterator

from paceline.hub.cache import cached_repos
from paceline.hub.conversions import converted_models
from paceline.hub.folders import LocalModel
from paceline.hub.other_apps import other_apps_models
from paceline.hub.selection import list_candidates, list_tags
from paceline.hub.urls import downloaded_models
from paceline.model_files import split_paths


def local_models(*, drafts: bool = True) -> list[LocalModel]:
    """List every complete model, sorted by name. Of two with one name, Paceline's own is listed.

    `drafts` includes the drafters of a repository that holds nothing else.
    """
    found = [*_hub_models(drafts), *converted_models(), *downloaded_models(), *other_apps_models()]
    by_name: dict[str, LocalModel] = {}
    for model in found:
        if is_complete(model):
            by_name.setdefault(model.name, model)
    return sorted(by_name.values(), key=lambda model: model.name.lower())


def is_complete(model: LocalModel) -> bool:
    try:
        return all(shard.is_file() for shard in split_paths(model.path))
    except PermissionError:
        return False


def _hub_models(drafts: bool) -> Iterator[LocalModel]:
    for cache in cached_repos():
        for snapshot in cache.snapshots():  # the newest first
            for tag, variant, is_default in list_tags(list_candidates(snapshot, draft=drafts)):
                path = snapshot.folder / variant.shards[0]
                yield LocalModel(f"{cache.repo}:{tag}", path, "hub", is_default=is_default)
