"""Deleting a model that Paceline downloaded or converted. Other programs' files are left alone."""

import shutil
from pathlib import Path
from typing import NamedTuple

from paceline.errors import ModelError, ModelNotFoundError
from paceline.hub.cache import RepoCache, cached_repos
from paceline.hub.folders import LocalModel
from paceline.hub.local import local_models
from paceline.hub.matching import match_name
from paceline.model_files import split_paths
from paceline.storage import explain_os_errors

_OTHER_APPS = {
    "ollama": "Ollama; run `ollama rm`",
    "lmstudio": "LM Studio; delete it there",
    "llama.cpp": "llama.cpp; delete its file yourself",
}


class Removal(NamedTuple):
    """What removing a model deleted."""

    name: str
    paths: list[Path]
    freed_bytes: int


def find_removable(name: str) -> LocalModel:
    """Find the one model that a name means, and check that it is Paceline's to delete."""
    with explain_os_errors(f"remove {name}"):
        if not (model := match_name(name, local_models(), by_default=False)):
            raise ModelNotFoundError(f"No model is listed as {name}; see `paceline models`.")
        if owner := _OTHER_APPS.get(model.origin):
            raise ModelError(f"{model.name} belongs to {owner}.")
        if model.origin == "hub" and not _downloaded_blobs(model):
            raise ModelError(
                f"Paceline has no record of downloading {model.name}, and other programs share "
                f"that cache; run `hf cache rm model/{_repo(model)}` to delete it."
            )
    return model


def remove_model(model: LocalModel) -> Removal:
    """Delete a model. With a repository's last one go the other files that Paceline got from it."""
    sizes: dict[Path, int] = {}
    with explain_os_errors(f"remove {model.name}"):
        cache = next((each for each in cached_repos() if each.repo == _repo(model)), None)
        if cache and model.origin == "hub":
            sizes = cache.delete_blobs(_downloaded_blobs(model))
        else:
            for shard in split_paths(model.path):
                sizes[shard] = shard.stat().st_size
                shard.unlink()
        if model.origin == "url":
            shutil.rmtree(model.path.parent)
        remaining = (each for each in local_models() if each.origin in ("hub", "converted"))
        if cache and not any(_repo(each) == cache.repo for each in remaining):
            sizes |= cache.delete_blobs(cache.downloaded_blobs())
    return Removal(model.name, list(sizes), sum(sizes.values()))


def _repo(model: LocalModel) -> str:
    return model.name.rpartition(":")[0]


def _downloaded_blobs(model: LocalModel) -> set[Path]:
    """Return the blobs of a hub model's shards if Paceline downloaded them all, or else none."""
    blobs = {shard.resolve() for shard in split_paths(model.path)}
    return blobs if blobs <= RepoCache(_repo(model)).downloaded_blobs() else set()
