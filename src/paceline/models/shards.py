"""The naming rule of a model in several files: x-00001-of-00003.gguf and its siblings."""

import re
from pathlib import Path

from paceline.errors import ModelNotFoundError

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.I)


def shard_names(name: str) -> list[str]:
    """The names of all shards, given any one of them; `[name]` for a single file."""
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    return [
        f"{shard['stem']}-{number:05}-of-{shard['count']}{shard['suffix']}"
        for number in range(1, int(shard["count"]) + 1)
    ]


def model_stem(name: str) -> str:
    """A GGUF file's name without its shard number and extension."""
    shard = _SHARD.fullmatch(name)
    return shard["stem"] if shard else name[: -len(".gguf")]


def split_paths(first: Path) -> list[Path]:
    """The paths of all of a model's shards, which need not exist; `[first]` for a single file."""
    return [first.with_name(name) for name in shard_names(first.name)]


def first_of_complete_set(shard: Path) -> Path:
    """The first shard of the model that `shard` belongs to, once all are known to exist."""
    paths = split_paths(shard)
    for number, path in enumerate(paths, 1):
        if not path.is_file():
            raise ModelNotFoundError(f"Shard {number} of {len(paths)} is missing: {path}.")
    return paths[0]
