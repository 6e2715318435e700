"""Finding the models in a local folder, such as one of LM Studio's or a server's `models_dir`."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from paceline.hub.file_names import classify_local_files, is_adapter_or_imatrix
from paceline.hub.selection import choose_projector, list_candidates
from paceline.model_files import LocalFolder, scan_files

Origin = Literal["hub", "converted", "url", "ollama", "lmstudio", "llama.cpp", "folder"]


class LocalModel(NamedTuple):
    """A GGUF model that is on this machine, and the name by which it is listed."""

    name: str
    path: Path
    """The model's file, or the first of its shards."""
    origin: Origin
    projector: Path | None = None
    """The projector that goes with it. Those of the hub's models are found by their repository."""
    is_default: bool = False
    """Whether it is the one that its name means without a tag, if there are several."""


def scan_folder(folder: Path, *, depth: int = 2) -> LocalFolder:
    """List the files of a local folder, leaving out adapters and importance matrices."""
    folder = folder.resolve()
    files = scan_files(folder, depth=depth)
    # Those are often written beside the model that they were made from, under any name.
    kept = {name: file for name, file in files.items() if not is_adapter_or_imatrix(folder / name)}
    return LocalFolder(str(folder), folder, classify_local_files(kept, folder))


def folder_models(folder: Path) -> Iterator[LocalModel]:
    """Yield the models of a folder and its subfolders, each named by its file's stem.

    As in llama-server, a subfolder's only model has the subfolder's name, and only a model in a
    subfolder has a projector.
    """
    source = scan_folder(folder, depth=1)
    variants = list_candidates(source, draft=False)
    subfolders = [PurePosixPath(variant.stem).parent.name for variant in variants]
    for variant, subfolder in zip(variants, subfolders, strict=True):
        is_alone = subfolder and subfolders.count(subfolder) == 1
        projector = choose_projector(source, None, variant.shards[0])
        is_beside = projector and subfolder and projector.startswith(f"{subfolder}/")
        yield LocalModel(
            subfolder if is_alone else PurePosixPath(variant.stem).name,
            source.folder / variant.shards[0],
            "folder",
            source.folder / projector if projector and is_beside else None,
        )
