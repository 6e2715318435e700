"""Finding the models that Ollama, LM Studio and llama.cpp have downloaded, to read in place."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from paceline.hub.folders import LocalModel, scan_folder
from paceline.hub.ollama import ollama_models
from paceline.hub.selection import choose_projector, list_candidates, list_tags
from paceline.storage import read_cached_json

_OWNER_AND_REPO = re.compile(r"[^_]+_[^_]+-GGUF_", re.IGNORECASE)


def other_apps_models() -> list[LocalModel]:
    """List the other programs' models. A folder that cannot be read has none."""
    models: list[LocalModel] = []
    for find in (ollama_models, _lm_studio_models, _llama_cpp_models):
        with suppress(OSError):
            models += find()
    return models


def _lm_studio_models() -> Iterator[LocalModel]:
    """LM Studio keeps a repository's files in `<owner>/<repo>/`."""
    for home in (Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"):
        chosen = read_cached_json(home / "settings.json").get("downloadsFolder")
        root = Path(chosen) if chosen and isinstance(chosen, str) else home / "models"
        for folder in sorted(root.glob("[!.]*/[!.]*/")):
            with suppress(OSError):
                source = scan_folder(folder, depth=1)
                for tag, variant, is_default in list_tags(list_candidates(source, draft=False)):
                    projector = choose_projector(source, None, variant.shards[0])
                    yield LocalModel(
                        f"{folder.parent.name}/{folder.name}:{tag}",
                        source.folder / variant.shards[0],
                        "lmstudio",
                        source.folder / projector if projector else None,
                        is_default,
                    )


def _llama_cpp_models() -> Iterator[LocalModel]:
    """Before it used Hugging Face's cache, llama.cpp kept files named `<owner>_<repo>_<file>`."""
    caches = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME")
    folder = Path(os.environ.get("LLAMA_CACHE") or f"{caches or '~/.cache'}/llama.cpp")
    source = scan_folder(folder.expanduser(), depth=0)
    for variant in list_candidates(source, draft=False):
        prefix = found[0] if (found := _OWNER_AND_REPO.match(variant.stem)) else ""
        siblings = {name: file for name, file in source.files.items() if name.startswith(prefix)}
        projector = choose_projector(replace(source, files=siblings), None, variant.shards[0])
        yield LocalModel(
            variant.stem.removeprefix(prefix),
            source.folder / variant.shards[0],
            "llama.cpp",
            source.folder / projector if projector and prefix else None,
        )
