"""What a model's name stands for: a file, a folder, a repository or a URL."""

import os
import re
from pathlib import Path

from paceline.errors import ModelError, ModelNotFoundError
from paceline.models.hub_cache import RepoCache
from paceline.models.selection import holds_no_model
from paceline.models.source import Source, scan_files
from paceline.models.storage import explain_os_errors
from paceline.models.urls import UrlModel
from paceline.options.base import home_expanded

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def parse_name(name: str | os.PathLike[str]) -> tuple[Path | RepoCache | UrlModel, str | None]:
    """The file, folder, repository or URL that a name stands for, and its tag."""
    text = os.fspath(name)
    if not text:
        raise ModelNotFoundError("The model's name is empty.")
    if text.lower().startswith(("http://", "https://")):
        return UrlModel(text), None
    with explain_os_errors(f"get {text}"):
        if (path := home_expanded(text)).is_dir() or path.is_file():
            return path, None
        if path.exists():
            raise ModelError(f"{text} is not a regular file.")
        base, _, tag = text.rpartition(":") if ":" in text else (text, "", "")
        if base and home_expanded(base).is_dir():
            return home_expanded(base), tag or None
        if base and home_expanded(base).is_file():
            raise ModelNotFoundError(f"{base} is a single file, so it takes no :{tag}.")
        if text.lower().endswith(".gguf") or not isinstance(name, str):
            raise ModelNotFoundError(f"There is no file or folder {text}.")
        if _REPO.fullmatch(base):
            return RepoCache(base), tag or None
    raise ModelNotFoundError(
        f"There is no file or folder {text}, and a model on the hub is named owner/repo[:QUANT]."
    )


def folder_source(folder: Path) -> Source:
    folder = folder.resolve()
    files = scan_files(folder, depth=2)
    # A tool may have written its result beside the model that it was made from.
    kept = {name: file for name, file in files.items() if not holds_no_model(folder / name)}
    return Source(str(folder), folder, kept)
