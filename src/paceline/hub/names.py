"""Parsing a model's name into a file, a folder, a hub repository or a URL."""

import os
import re
from pathlib import Path

from paceline.errors import ModelError, ModelNotFoundError
from paceline.hub.cache import RepoCache
from paceline.hub.folders import LocalModel
from paceline.hub.local import local_models
from paceline.hub.matching import match_name
from paceline.hub.ollama import explain_unlisted
from paceline.hub.other_apps import other_apps_models
from paceline.hub.urls import UrlModel
from paceline.options.base import home_expanded
from paceline.storage import explain_os_errors

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# A repository as Ollama names it, or the address of its page.
_HUB_ADDRESS = re.compile(
    rf"(?:https://)?(?:hf|huggingface)\.co/(?P<repo>{_REPO.pattern})/?"
    r"(?::(?:latest|(?P<tag>[\w.-]+?)(?:\.gguf)?))?",
    re.ASCII,
)


def parse_name(name: str | os.PathLike[str]) -> tuple[Path | RepoCache | UrlModel, str | None]:
    """Parse a model's name into a path, hub repository or URL, and its quantization tag, if any."""
    text = os.fspath(name)
    if not text:
        raise ModelNotFoundError("The model's name is empty.")
    on_hub = _HUB_ADDRESS.fullmatch(text)
    if text.lower().startswith(("http://", "https://")) and not on_hub:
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
        if isinstance(name, str) and (model := find_local_model(name)):
            if model.origin != "hub":
                return model.path, None
            repo, _, tag = model.name.rpartition(":")
            return RepoCache(repo), tag
        if on_hub and isinstance(name, str):
            return RepoCache(on_hub["repo"]), on_hub["tag"]
        if text.lower().endswith(".gguf") or not isinstance(name, str):
            raise ModelNotFoundError(f"There is no file or folder {text}.")
        if _REPO.fullmatch(base):
            return RepoCache(base), tag or None
        explain_unlisted(text)
    raise ModelNotFoundError(
        f"There is no file or folder {text}, and `paceline models` lists no such model. A model on "
        "the hub is named owner/repo[:QUANT]."
    )


def find_local_model(name: str) -> LocalModel | None:
    """Find the model on this machine that a short name, or another program's name, means.

    A name that could be a repository on the hub must be exactly that of another program's model.
    """
    if name.lower().endswith(".gguf") and ":" not in name:  # Ollama's tags may end like that
        return None
    if "/" not in name:
        return match_name(name, local_models(), by_prefix=True)

    def is_named(model: LocalModel) -> bool:
        untagged = model.name.rpartition(":")[0] if model.is_default else None
        return name in (model.name, untagged)

    if not any(map(is_named, other_apps_models())):  # which saves listing the hub's cache
        return None
    named = list(filter(is_named, local_models()))
    is_cached = any(model.origin in ("hub", "converted") for model in named)
    return None if is_cached else next(iter(named), None)


def public_name(name: str) -> str:
    """Return a model's name without the password or signature that a URL may have."""
    return UrlModel(name).name if name.lower().startswith(("http://", "https://")) else name


def names_one_file(name: str | os.PathLike[str]) -> bool:
    """Whether a model's name is a file or a URL, rather than a folder or a repository."""
    location, _ = parse_name(name)
    return isinstance(location, UrlModel) or (isinstance(location, Path) and location.is_file())


def is_untagged_source(name: str | os.PathLike[str]) -> bool:
    """Whether a model's name is a folder or a repository, without a quantization tag."""
    _, tag = parse_name(name)
    return tag is None and not names_one_file(name)
