"""Getting a model as it was published: its Hugging Face checkpoint, or its unquantized GGUF."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from paceline.conversion.checkpoint import read_checkpoint
from paceline.errors import ModelError, ModelNotFoundError
from paceline.hub.cache import RepoCache
from paceline.hub.folders import scan_folder
from paceline.hub.names import is_untagged_source, parse_name
from paceline.hub.resolve import (
    ModelQuery,
    find_in_snapshot,
    is_offline,
    not_cached_error,
    obtain_model,
    parse_query,
    query_hub,
    resolve_model,
)
from paceline.hub.selection import find_by_tag, list_candidates, require_one_model
from paceline.hub.urls import UrlModel
from paceline.model_files import LocalFolder, ModelSource
from paceline.storage import explain_os_errors

_Result = TypeVar("_Result")

_FLOAT_TAGS = ("BF16", "F16", "F32")


def read_original(
    name: str | os.PathLike[str],
    read: Callable[[ModelSource], _Result],
    *,
    hf_token: str | None,
    offline: bool,
    progress: bool = False,
) -> _Result:
    """Call `read` on the `ModelSource` of the Hugging Face model `name`, and return its result.

    Cached snapshots are tried first, and the hub only if `read` needs a file that they lack.
    """
    location, _tag = parse_name(name)
    with explain_os_errors(f"get {os.fspath(name)}"):
        if isinstance(location, RepoCache):
            for snapshot in location.snapshots():
                # Without a listing, any error may only mean that a file was not downloaded.
                with suppress(ModelNotFoundError if snapshot.has_listing else ModelError):
                    return read(snapshot)
            if is_offline(offline):
                raise not_cached_error(location.repo)
            return read(query_hub(location, hf_token, progress=progress))
        if isinstance(location, UrlModel) or not location.is_dir():
            raise ModelError(
                f"{os.fspath(name)} is a single file; name the Hugging Face folder or repository "
                "that it was made from, whose adapters fit the GGUF file too."
            )
        return read(scan_folder(location))


def download_without_converting(name: str) -> None:
    """Download the files that `resolve_model` needs for a repository. This needs no libllama."""
    location, query = parse_query(name, None, None, offline=False, progress=False)
    if not isinstance(location, RepoCache) or query.offline:
        return
    if any(find_in_snapshot(snapshot, query) for snapshot in location.snapshots()):
        return
    revision = query_hub(location, None, progress=False)
    if list_candidates(revision, draft=False):
        obtain_model(revision, query)
    else:
        read_checkpoint(revision)
    location.set_main(revision.commit)


def resolve_unquantized(
    name: str | os.PathLike[str],
    *,
    hf_file: str | None,
    hf_token: str | None,
    offline: bool,
    progress: bool,
) -> Path:
    """Return a model's GGUF file as `resolve_model` does, but unquantized if no tag is given."""
    if hf_file or not is_untagged_source(name):
        return resolve_model(
            name, hf_file=hf_file, hf_token=hf_token, offline=offline, progress=progress
        )

    def obtain_floats(source: ModelSource) -> Path:
        offered = list_candidates(source, draft=False)
        tag = next((tag for tag in _FLOAT_TAGS if find_by_tag(offered, tag)), None)
        # In a folder, a GGUF file may be an old conversion of the safetensors beside it.
        prefers_safetensors = tag is None or isinstance(source, LocalFolder)
        if prefers_safetensors and (dtype := _safetensors_type(source, has_gguf=bool(offered))):
            originals = {k: v for k, v in source.files.items() if not k.lower().endswith(".gguf")}
            source, tag = replace(source, files=originals), dtype
        else:
            require_one_model(source, offered, None)
        return obtain_model(source, ModelQuery(tag, progress=progress))

    return read_original(name, obtain_floats, hf_token=hf_token, offline=offline, progress=progress)


def _safetensors_type(source: ModelSource, *, has_gguf: bool) -> str | None:
    """Return the float type of the safetensors in `source`, or None to use a GGUF file instead."""
    if not any(name.endswith(".safetensors") for name in source.files):
        return None
    try:
        return read_checkpoint(source).tensors[0].dtype
    except ModelError:
        if has_gguf:
            return None
        raise
