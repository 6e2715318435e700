"""Choosing one model among the GGUF files of a repository or folder."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from paceline.errors import ModelNotFoundError
from paceline.hub.file_names import (
    DRAFT,
    TAG,
    HeadKind,
    bits_per_weight,
    has_head_prefix,
    model_words,
    named_head_kind,
    whole_word,
)
from paceline.model_files import Contents, LocalFolder, ModelSource, model_stem, shard_names
from paceline.storage import format_size

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
"""The quantization types to pick for a name without a tag, in llama.cpp's order."""

_PROJECTOR_TAG = "F16"  # the usual type of a projector
_ACCESSORY = re.compile(r"mmproj|projector|imatrix", re.IGNORECASE)


@dataclass(frozen=True)
class GgufVariant:
    """One GGUF file or set of shards in a repository or folder, with its quantization and role."""

    shards: list[str]
    size: int
    contents: Contents | None = None

    @property
    def stem(self) -> str:
        return model_stem(self.shards[0])

    @property
    def tag(self) -> str:
        """The last quantization type in the file's path, or the file's name if there is none."""
        tags = TAG.findall(self.stem)
        return str(tags[-1]).upper() if tags else self.stem.rpartition("/")[2]

    @property
    def model_words(self) -> frozenset[str]:
        return model_words(self.shards[0])

    @property
    def head_kind(self) -> HeadKind | None:
        """The file's kind of draft head, if any. The GGUF header overrides the file name."""
        named = named_head_kind(self.stem)
        if self.contents is None:
            # Like llama.cpp, take "MTP" within a file's name to mean a model that includes it.
            folder = self.stem.rpartition("/")[0]
            is_marked_as_head = has_head_prefix(self.stem) or named_head_kind(folder)
            return named if named != "mtp" or is_marked_as_head else None
        if (self.contents, named) == ("dflash", "dspark"):  # the two share an architecture
            return named
        return None if self.contents == "model" else self.contents

    @property
    def role(self) -> Literal["model", "draft", "accessory"]:
        """Whether the file is a whole model, a drafter, or a projector or importance matrix."""
        if _ACCESSORY.search(self.stem):
            return "accessory"
        return "draft" if self.head_kind or DRAFT.search(self.stem) else "model"

    def matches(self, tag: str) -> bool:
        """Whether `tag` is this file's quantization, alone or with adjacent words: `i1-Q4_K_M`."""
        has_our_tag = self.tag.upper() in (tag.upper(), *TAG.findall(tag.upper()))
        return has_our_tag and whole_word(re.escape(tag)).search(self.stem) is not None


def list_variants(source: ModelSource) -> list[GgufVariant]:
    """List the GGUF files of `source` with shards grouped, top-level files first, then by name."""
    sizes: dict[str, int] = {}
    contents: dict[str, Contents | None] = {}
    for name, file in source.files.items():
        if name.lower().endswith(".gguf"):
            first = shard_names(name)[0]
            sizes[first] = sizes.get(first, 0) + file.size
            contents[first] = contents.get(first) or file.contents
    ordered = sorted(sizes, key=lambda name: (name.count("/"), name))
    return [GgufVariant(shard_names(name), sizes[name], contents[name]) for name in ordered]


def list_candidates(source: ModelSource, *, draft: bool) -> list[GgufVariant]:
    """List the whole models in `source`. If it has none and `draft` is set, list its drafters."""
    everything = list_variants(source)
    models = [variant for variant in everything if variant.role == "model"]
    return models or [variant for variant in everything if draft and variant.role == "draft"]


def find_by_tag(offered: list[GgufVariant], tag: str | None) -> GgufVariant | None:
    """Find the GGUF file of quantization `tag`. For None, try `DEFAULT_TAGS`, then any file."""
    for wanted in [tag] if tag else DEFAULT_TAGS:
        if found := _filter_by_tag(offered, wanted):
            return found[0]
    return offered[0] if offered and not tag else None


def list_tags(offered: list[GgufVariant]) -> list[tuple[str, GgufVariant, bool]]:
    """Give each GGUF file the tag that selects it, and say whether it is selected without one."""
    default = find_by_tag(offered, None)
    # If two files share a tag, it selects the first, so the other needs its name.
    return [
        (each.tag if find_by_tag(offered, each.tag) == each else each.stem, each, each == default)
        for each in offered
    ]


def require_by_tag(source: ModelSource, offered: list[GgufVariant], tag: str | None) -> GgufVariant:
    """Find the GGUF file of quantization `tag`, or raise an error that lists the tags offered."""
    if found := find_by_tag(offered, tag):
        return found
    choices = ", ".join(f"{variant.tag} ({format_size(variant.size)})" for variant in offered)
    raise ModelNotFoundError(f"{source.name} has no {tag} file; it offers {choices}.")


def require_one_model(source: ModelSource, offered: list[GgufVariant], tag: str | None) -> None:
    """Raise an error if `source` is a local folder in which `tag` matches several models.

    A repository is taken to hold one model, however its files are named, as in llama.cpp.
    """
    meant = _filter_by_tag(offered, tag) if tag else offered
    is_named = any(variant.stem == tag for variant in meant)
    if isinstance(source, LocalFolder) and not is_named and len(model_names(meant)) > 1:
        choices = ", ".join(str(source.folder / variant.shards[0]) for variant in meant)
        raise ModelNotFoundError(f"{source.name} holds several models; name one of {choices}.")


def model_names(offered: list[GgufVariant]) -> set[frozenset[str]]:
    """Return the distinct model names in `offered`, as sets of words. `model.gguf` adds none."""
    return {words for variant in offered if (words := variant.model_words)}


def _filter_by_tag(offered: list[GgufVariant], tag: str) -> list[GgufVariant]:
    """List the GGUF files that match `tag`. Unsloth's `UD-Q4_K_M` matches `Q4_K_M`, but is last."""
    forms = (tag, f"UD-{tag}")
    named = [variant for variant in offered if variant.stem == tag]
    return named or [each for text in forms for each in offered if each.matches(text)]


def choose_projector(source: ModelSource, tag: str | None, file: str | None) -> str | None:
    """Return the name of the projector file nearest to a model, by folder and then precision.

    The model is the one in `file`, or else the one of quantization `tag`.
    """
    model: GgufVariant | None  # None if the model is converted from safetensors
    if file:
        model = GgufVariant(shard_names(file), size=0)
    else:
        model = find_by_tag(list_candidates(source, draft=False), tag)
    wanted = model.tag if model else (tag or _PROJECTOR_TAG).upper()
    folders = PurePosixPath(model.shards[0] if model else "model").parents

    def distance(projector: GgufVariant) -> tuple[int, bool, int, bool]:
        return (
            folders.index(_path(projector).parent),
            projector.tag != wanted,
            abs(bits_per_weight(projector.tag) - bits_per_weight(wanted)),
            projector.tag != _PROJECTOR_TAG,
        )

    offered = [
        variant
        for variant in list_variants(source)
        if "mmproj" in _path(variant).name.lower() and _path(variant).parent in folders
    ]
    return min(offered, key=distance).shards[0] if offered else None


def _path(variant: GgufVariant) -> PurePosixPath:
    return PurePosixPath(variant.shards[0])
