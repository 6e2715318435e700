"""Managing the cached models: `pull` downloads or updates one, and `list_models` lists them."""

import os
from dataclasses import dataclass
from pathlib import Path

from paceline.hub.folders import Origin
from paceline.hub.heads import HeadQuery, fetch_best_head
from paceline.hub.local import local_models
from paceline.hub.projectors import obtain_projector
from paceline.hub.resolve import (
    obtain_model,
    parse_query,
    query_hub,
    resolve_offline,
    resolve_path,
    resolve_url,
)
from paceline.hub.urls import UrlModel
from paceline.model_files import split_paths
from paceline.storage import explain_os_errors


@dataclass(frozen=True)
class CachedModel:
    """A GGUF model that is on this machine."""

    name: str
    """What to pass to `LLM` or `paceline run`."""
    path: Path
    """The model's GGUF file, or the first of its shards."""
    size_bytes: int
    """The size of all shards together."""
    origin: Origin
    """Where it came from: hub (as GGUF), converted, url, ollama, lmstudio or llama.cpp."""


def pull(
    name: str | os.PathLike[str],
    *,
    hf_file: str | None = None,
    hf_token: str | None = None,
    offline: bool = False,
    progress: bool | None = None,
    draft: bool = False,
    mmproj_auto: bool = True,
    head: bool = True,
) -> Path:
    """Download a model's newest revision, convert it if need be, and return its GGUF file.

    Args:
        name: A GGUF file, `FOLDER[:QUANT]`, `owner/repo[:QUANT]` on the hub, or a GGUF file's URL.
        hf_file: The exact file within the repository or folder, in place of a tag.
        hf_token: The hub token; by default that of `HF_TOKEN` or `hf auth login`.
        offline: Use only what is cached, as `HF_HUB_OFFLINE=1` does.
        progress: Whether to draw bars on stderr; by default only on a terminal.
        draft: Accept a draft file from a repository that holds no whole model.
        mmproj_auto: Also download the repository's projector for images or audio, if it has
            one. A draft model needs none.
        head: Also download the MTP, DFlash or EAGLE-3 draft head that is published beside the
            model, if there is one.

    Returns:
        The model's path; for a model in shards, that of the first.
    """
    location, query = parse_query(name, hf_file, hf_token, offline, progress, draft=draft)
    if isinstance(location, UrlModel):
        return resolve_url(location, query, refresh=True)
    with explain_os_errors(f"get {os.fspath(name)}"):
        if isinstance(location, Path):
            return resolve_path(location, query)
        if query.offline:
            return resolve_offline(location, query)
        revision = query_hub(location, hf_token, progress=query.progress)
        path = obtain_model(revision, query)
        location.set_main(revision.commit)
        if mmproj_auto and not draft:
            obtain_projector(revision, query)
        if head and not draft:
            fetch_best_head(revision, HeadQuery(path))
        return path


def list_models() -> list[CachedModel]:
    """List the models in the caches, and those of Ollama, LM Studio and llama.cpp, by name."""
    with explain_os_errors("list the models"):
        return [
            CachedModel(
                model.name,
                model.path,
                sum(shard.stat().st_size for shard in split_paths(model.path)),
                model.origin,
            )
            for model in local_models()
        ]
