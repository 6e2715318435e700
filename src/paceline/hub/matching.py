"""Finding a model in a list by its full or short name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from paceline.errors import ModelNotFoundError
from paceline.model_files import model_stem


class _Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def path(self) -> Path | None: ...
    @property
    def is_default(self) -> bool: ...


Named = TypeVar("Named", bound=_Named)


def match_name(
    name: str, models: Sequence[Named], *, by_prefix: bool = False, by_default: bool = True
) -> Named | None:
    """Find the one model that a name means, or None. Raise if it could mean several.

    Case does not matter. A short name lacks the owner, the tag or `-GGUF`, or is the file's stem.
    `by_prefix` also accepts the first words of one, and `by_default` picks a model's default tag.
    """
    wanted = name.lower().removesuffix(":latest")
    matches = (
        [each for each in models if each.name == name]
        or [each for each in models if each.name.lower() == name.lower()]
        or [each for each in models if each.name.lower() == wanted]
        or [each for each in models if wanted in _short_names(each)]
    )
    if by_prefix and not matches:
        start = re.compile(rf"{re.escape(name.lower())}[-_]")
        matches = [each for each in models if any(map(start.match, _short_names(each)))]
    if by_default and len({_split_tag(each.name)[0] for each in matches}) == 1:
        matches = [each for each in matches if each.is_default][:1] or matches
    if len(matches) > 1:
        names = ", ".join(each.name for each in matches)
        raise ModelNotFoundError(f"{name:.200} could mean several models; name one of {names}.")
    return matches[0] if matches else None


def file_stem(path: Path) -> str:
    """Return a model file's name without its shard number and `.gguf`."""
    return model_stem(path.name) if path.suffix.lower() == ".gguf" else path.name


def _short_names(model: _Named) -> set[str]:
    base, tag = _split_tag(model.name.lower())
    bases = {base, base.rpartition("/")[2]}
    bases |= {each.removesuffix("-gguf") for each in bases}
    names = bases | {f"{each}:{tag}" for each in bases if tag}
    if model.path and model.path.suffix.lower() == ".gguf":
        names.add(file_stem(model.path).lower())
    return names


def _split_tag(name: str) -> tuple[str, str]:
    base, colon, tag = name.rpartition(":")
    return (base, tag) if colon and "/" not in tag else (name, "")
