"""Choosing one model among the GGUF files of a repository or folder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from paceline.errors import ModelNotFoundError
from paceline.models.shards import model_stem, shard_names
from paceline.models.source import Source
from paceline.models.storage import format_size

DEFAULT_TAG = "Q4_K_M"


def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])", re.IGNORECASE)


_TAG = _word(r"(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?|F8_E4M3)")
_DRAFT = _word(r"draft(?:er)?|mtp|eagle-?\d?|dflash\d?|dspark")
_ACCESSORY = re.compile(r"mmproj|projector|imatrix", re.IGNORECASE)
_OTHER_TYPE = re.compile(rb"general\.type\x08\0{3}\x07\0{7}(?:adapter|imatrix)")


@dataclass(frozen=True)
class Variant:
    """One GGUF file, or one set of shards."""

    shards: list[str]
    size: int

    @property
    def stem(self) -> str:
        return model_stem(self.shards[0])

    @property
    def tag(self) -> str:
        """The last type named in the path, or failing that the file's own name."""
        tags = _TAG.findall(self.stem)
        return str(tags[-1]).upper() if tags else self.stem.rpartition("/")[2]

    @property
    def role(self) -> Literal["model", "draft", "accessory"]:
        if _ACCESSORY.search(self.stem):
            return "accessory"
        return "draft" if _DRAFT.search(self.stem) else "model"

    def answers_to(self, tag: str) -> bool:
        """Whether `tag` is ours whole, perhaps with neighbouring words as in `i1-Q4_K_M`."""
        has_our_tag = self.tag.upper() in (tag.upper(), *_TAG.findall(tag.upper()))
        return has_our_tag and _word(re.escape(tag)).search(self.stem) is not None


def holds_no_model(file: Path) -> bool:
    """Whether it says that it is an adapter or an importance matrix, as those do at their start."""
    if file.suffix.lower() != ".gguf":
        return False
    with file.open("rb") as stream:
        return _OTHER_TYPE.search(stream.read(512)) is not None


def variants(source: Source) -> list[Variant]:
    """Everything in GGUF, top-level files first and then by name."""
    sizes: dict[str, int] = {}
    for name, file in source.files.items():
        if name.lower().endswith(".gguf"):
            first = shard_names(name)[0]
            sizes[first] = sizes.get(first, 0) + file.size
    ordered = sorted(sizes, key=lambda name: (name.count("/"), name))
    return [Variant(shard_names(name), sizes[name]) for name in ordered]


def candidates(source: Source, *, draft: bool) -> list[Variant]:
    """What may be picked: whole models, or for a drafter draft files if there is nothing else."""
    everything = variants(source)
    models = [variant for variant in everything if variant.role == "model"]
    return models or [variant for variant in everything if draft and variant.role == "draft"]


def match(offered: list[Variant], tag: str | None) -> Variant | None:
    """The variant with that tag; with no tag, the default one or else the first."""
    found = next((variant for variant in offered if variant.answers_to(tag or DEFAULT_TAG)), None)
    return found or (offered[0] if offered and not tag else None)


def choose(source: Source, offered: list[Variant], tag: str | None) -> Variant:
    if found := match(offered, tag):
        return found
    choices = ", ".join(f"{variant.tag} ({format_size(variant.size)})" for variant in offered)
    raise ModelNotFoundError(f"{source.name} has no {tag} file; it offers {choices}.")
