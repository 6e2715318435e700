"""Listing the files of a model in a folder or repository, and naming the shards of a GGUF model."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from paceline.errors import ModelNotFoundError

WEIGHTS_FILE = re.compile(r"model[^/]*\.safetensors")
# The small files of a Hugging Face checkpoint that a conversion reads.
METADATA_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|added_tokens\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|model\.safetensors\.index\.json|modules\.json|[^/]*[Pp]ool[^/]*/config\.json"
)

ONLY_FOR_OLLAMA = (
    "Only Ollama's own engine can load this model; use a GGUF file of it from Hugging Face."
)

Contents = Literal["model", "mtp", "dflash", "eagle3"]
"""What a GGUF file holds: a whole model, or a trained draft head of some kind."""


class SourceFile(NamedTuple):
    """The size and version of one file in a `ModelSource`."""

    size: int
    version: str  # changes whenever the contents do
    contents: Contents | None = None  # from the GGUF header, if the file name is ambiguous


@dataclass(frozen=True)
class ModelSource:
    """A local folder or hub repository and its list of files, downloaded or not."""

    name: str  # `owner/repo`, or a folder's absolute path
    folder: Path  # where the files are once downloaded
    files: Mapping[str, SourceFile]  # by path within `folder`, with forward slashes

    def has_local(self, names: Iterable[str]) -> bool:
        """Whether all the named files are on this machine already."""
        return all((self.folder / name).is_file() for name in names)

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that the named files are in `folder`. Subclasses may download them."""
        for name in names:
            if not self.has_local([name]):
                raise ModelNotFoundError(f"{name} of {self.name} is not on this machine.")


class LocalFolder(ModelSource):
    """A `ModelSource` for a local folder. Unlike a repository, it may hold several models."""


def scan_files(folder: Path, *, depth: int) -> dict[str, SourceFile]:
    """List the files in `folder` and `depth` levels of subfolders, except hidden ones."""
    files: dict[str, SourceFile] = {}
    for path in folder.iterdir():
        if path.name.startswith(".") or not os.access(path, os.R_OK):
            continue
        if path.is_file():
            files[path.name] = SourceFile(path.stat().st_size, _file_version(path))
        elif path.is_dir() and depth > 0:
            inner = scan_files(path, depth=depth - 1)
            files |= {f"{path.name}/{name}": file for name, file in inner.items()}
    return files


def _file_version(path: Path) -> str:
    # The hub cache links each name to a blob that is named by its hash.
    if path.is_symlink() and (blob := path.readlink()).parent.name == "blobs":
        return blob.name
    status = path.stat()
    # Copying tools restore the modification time, but cannot restore the change time.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.I)


def shard_names(name: str) -> list[str]:
    """Return the names of all shards of a GGUF model, given any one; `[name]` for a single file."""
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    return [
        f"{shard['stem']}-{number:05}-of-{shard['count']}{shard['suffix']}"
        for number in range(1, int(shard["count"]) + 1)
    ]


def model_stem(name: str) -> str:
    """Return a GGUF file's name without its shard number and extension."""
    shard = _SHARD.fullmatch(name)
    return shard["stem"] if shard else name[: -len(".gguf")]


def split_paths(first: Path) -> list[Path]:
    """Return the paths of a GGUF model's shards, existing or not; `[first]` for a single file."""
    return [first.with_name(name) for name in shard_names(first.name)]


def refusal_hint(path: Path, reason: str) -> str:
    """Return a sentence to append to libllama's refusal of a file, if that is one of Ollama's.

    Ollama's own engine has other names for some architectures and tensors, and keeps a vision
    encoder in the model's file.
    """
    is_blob = re.fullmatch(r"sha256-[0-9a-f]{64}", path.name)
    is_about_contents = re.search(r"architecture|tensor|hyperparameter|vocab|key", reason)
    return f" {ONLY_FOR_OLLAMA}" if is_blob and is_about_contents and "alloc" not in reason else ""


def require_all_shards(shard: Path) -> Path:
    """Check that every shard of a GGUF model exists, given any one, and return the first."""
    paths = split_paths(shard)
    for number, path in enumerate(paths, 1):
        if not path.is_file():
            raise ModelNotFoundError(f"Shard {number} of {len(paths)} is missing: {path}.")
    return paths[0]
