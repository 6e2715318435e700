"""Finding and downloading the multimodal projector (`mmproj` file) that goes with a model."""

import logging
import os
from pathlib import Path

from paceline.errors import ModelError
from paceline.hub.cache import RepoCache
from paceline.hub.folders import scan_folder
from paceline.hub.names import find_local_model
from paceline.hub.resolve import ModelQuery, find_in_snapshot, parse_query, query_hub
from paceline.hub.selection import (
    choose_projector,
)
from paceline.model_files import ModelSource
from paceline.storage import explain_os_errors

logger = logging.getLogger(__name__)


def resolve_projector(
    name: str | os.PathLike[str],
    *,
    hf_file: str | None = None,
    hf_token: str | None = None,
    offline: bool = False,
    progress: bool | None = None,
) -> Path | None:
    """Return the projector for the model that `resolve_model` gives for the same arguments.

    A path to a single file or a URL has none. Nor does a cached model whose projector cannot be
    downloaded, so that it still runs on text.
    """
    location, query = parse_query(name, hf_file, hf_token, offline, progress)
    with explain_os_errors(f"get the projector of {os.fspath(name)}"):
        if isinstance(location, RepoCache):
            return _resolve_in_repo(location, query)
        if isinstance(location, Path) and location.is_dir():
            return obtain_projector(scan_folder(location), query)
        if isinstance(name, str) and isinstance(location, Path) and not os.path.lexists(name):
            model = find_local_model(name)
            return model.projector if model else None
    return None


def _resolve_in_repo(cache: RepoCache, query: ModelQuery) -> Path | None:
    snapshots = list(cache.snapshots())
    with_model = next((each for each in snapshots if find_in_snapshot(each, query)), None)
    # The model's own snapshot, and then the newer ones, where a later download would have gone.
    relevant = snapshots[snapshots.index(with_model) :: -1] if with_model else snapshots[:1]
    for snapshot in relevant:
        name = choose_projector(snapshot, query.tag, query.file)
        if name and snapshot.has_local([name]):
            return snapshot.folder / name
        # A model that another tool cached has no listing, but asking would slow every text model.
        if not name and (snapshot.has_listing or snapshot is with_model):
            return None
    if not query.offline:
        is_optional = bool(snapshots) and not cache.latest_listing()  # most models have none
        try:
            revision = query_hub(
                cache, query.token, progress=query.progress, is_optional=is_optional
            )
            return obtain_projector(revision, query)
        except ModelError as error:
            if not snapshots:
                raise
            logger.warning("The projector of %s could not be fetched. %s", cache.repo, error)
    for snapshot in relevant:
        if path := obtain_projector(snapshot.downloaded_only(), query):
            return path
    return None


def obtain_projector(source: ModelSource, query: ModelQuery) -> Path | None:
    """Return the projector in `source` for the model of `query`, if any. Download it if needed."""
    if not (name := choose_projector(source, query.tag, query.file)):
        return None
    source.fetch([name])
    return source.folder / name
