"""Reading Ollama's store of models, which is never written to.

manifests/<host>/<namespace>/<model>/<tag>    JSON that lists the model's layers
blobs/sha256-<digest>                         a layer: a GGUF file, a system prompt and so on
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import ModelError
from paceline.hub.folders import LocalModel
from paceline.hub.matching import match_name
from paceline.model_files import ONLY_FOR_OLLAMA
from paceline.storage import read_cached_json
from paceline.textfiles import read_text

_LAYER_PREFIX = "application/vnd.ollama.image."
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where the Linux installer's user has it


class Modelfile(NamedTuple):
    """The `SYSTEM` and `PARAMETER` settings of a model in Ollama's store."""

    system: str = ""
    parameters: dict[str, Any] = {}  # noqa: RUF012


class _Manifest(NamedTuple):
    name: str
    layers: dict[str, Path]
    """The blob of each kind of layer, such as "model" or "projector"."""


def ollama_models() -> Iterator[LocalModel]:
    """Yield the models in Ollama's store that are a GGUF file with no adapter."""
    for manifest in _read_manifests():
        if "model" in manifest.layers and "adapter" not in manifest.layers:
            yield _as_model(manifest)


def _as_model(manifest: _Manifest) -> LocalModel:
    name, layers = manifest
    is_default = name.endswith(":latest")
    return LocalModel(name, layers["model"], "ollama", layers.get("projector"), is_default)


def explain_unlisted(name: str) -> None:
    """Raise an error that says why `ollama_models` leaves a model out, if the store has it."""
    if not (manifest := _find_manifest(name)):
        return
    model, adapter = map(manifest.layers.get, ("model", "adapter"))
    if not model:
        raise ModelError(f"Ollama's {manifest.name} is not a GGUF file. {ONLY_FOR_OLLAMA}")
    if adapter:
        raise ModelError(f"Ollama's {manifest.name} has an adapter; name {model} --lora {adapter}.")
    raise ModelError(f"Ollama's {manifest.name} lacks its file; run `ollama pull` again.")


def read_modelfile(path: Path, *names: str) -> Modelfile:
    """Return the settings of Ollama's model at `path` that one of `names` means, if any does."""
    # Models that were created from the same file differ only in their settings.
    manifests = {each.name: each for each in _read_manifests() if each.layers.get("model") == path}
    models = [_as_model(manifest) for manifest in manifests.values()]
    found = next(filter(None, (match_name(name, models, by_prefix=True) for name in names)), None)
    layers = manifests[found.name].layers if found else {}
    system = read_text(layers["system"], error=ModelError) if "system" in layers else ""
    return Modelfile(system, read_cached_json(layers["params"]) if "params" in layers else {})


def _find_manifest(name: str) -> _Manifest | None:
    wanted = (name.lower(), f"{name.lower()}:latest")
    return next((each for each in _read_manifests() if each.name.lower() in wanted), None)


def _read_manifests() -> Iterator[_Manifest]:
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen)] if chosen else [Path("~/.ollama/models"), _SERVICE_STORE]
    for store in map(Path.expanduser, stores):
        if not os.access(store / "manifests", os.R_OK):
            continue
        for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
            if "layers" in (manifest := read_cached_json(path)):
                yield _Manifest(_model_name(path), dict(_find_layers(manifest["layers"], store)))


def _model_name(manifest: Path) -> str:
    """Name a model as `ollama list` does, without the default host and namespace."""
    *parts, tag = manifest.parts[-4:]
    name = "/".join(parts).removeprefix("registry.ollama.ai/").removeprefix("library/")
    return f"{name}:{tag}"


def _find_layers(layers: object, store: Path) -> Iterator[tuple[str, Path]]:
    for layer in layers if isinstance(layers, list) else ():
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)}:
                if re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
                    blob = store / "blobs" / digest.replace(":", "-")
                    yield kind.removeprefix(_LAYER_PREFIX), blob
