"""The model to measure or quantize, which a name without a tag should give at full precision."""

import os
from pathlib import Path

from paceline.models import selection
from paceline.models.hub_cache import RepoCache
from paceline.models.originals import read_original
from paceline.models.request import Request, obtain
from paceline.models.resolve import _parse, resolve_model
from paceline.models.source import Source

_FLOAT_TAGS = ("BF16", "F16", "F32")


def names_whole_source(name: str | os.PathLike[str]) -> bool:
    """Whether it is a folder or a repository, with no tag that picks one of its models."""
    place, tag = _parse(name)
    is_folder = isinstance(place, Path) and place.is_dir()
    return tag is None and (is_folder or isinstance(place, RepoCache))


def resolve_unquantized(
    name: str | os.PathLike[str],
    *,
    hf_file: str | None,
    hf_token: str | None,
    offline: bool,
    progress: bool,
) -> Path:
    """As `resolve_model`, but floats are the default where the source has them."""
    if hf_file or not names_whole_source(name):
        return resolve_model(
            name, hf_file=hf_file, hf_token=hf_token, offline=offline, progress=progress
        )

    def obtain_floats(source: Source) -> Path:
        return obtain(source, Request(_float_tag(source), None, draft=False, progress=progress))

    return read_original(name, obtain_floats, hf_token=hf_token, offline=offline, progress=progress)


def _float_tag(source: Source) -> str | None:
    if offered := selection.candidates(source, draft=False):
        return next((tag for tag in _FLOAT_TAGS if selection.match(offered, tag)), None)
    if not any(name.endswith(".safetensors") for name in source.files):
        return None

    from paceline.models.convert.checkpoint import read_checkpoint

    return read_checkpoint(source).tensors[0].dtype
