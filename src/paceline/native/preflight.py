"""Trying to load a model in a child process first, since libllama aborts on some malformed files.

The child builds the model and its graph without reading any weights. A success is recorded in the
`checked` folder of the cache, so only the first load of a file pays for the preflight.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import ModelError, PacelineError
from paceline.native.bindings import LLAMA_CPP_PYTHON
from paceline.native.child_process import ChildError, call_in_child
from paceline.native.context import Context
from paceline.native.embedding import EmbeddingContext
from paceline.native.head import HeadContext
from paceline.native.header import ModelFiles, read_headers
from paceline.native.hidden_states import HiddenLayer
from paceline.native.model import Model
from paceline.options import LoadOptions
from paceline.options.adapters import AdapterScale
from paceline.storage import cache_folder

# The options that change what is read from the file, or which graph is built.
_RELEVANT_OPTIONS = {
    "override_kv",
    "cache_type_k",
    "cache_type_v",
    "flash_attn",
    "swa_full",
    "kv_unified",
    "parallel",
    "batch_size",
    "ubatch_size",
    "lora",
    "lora_scaled",
    "image_min_tokens",
    "image_max_tokens",
}
# Caps the trial context when the batch size is huge. A round number.
_MAX_CELLS = 2**16


class ModelSpec(NamedTuple):
    """A model's files, and the options to load them with."""

    files: ModelFiles
    options: LoadOptions


def preflight(files: ModelFiles, options: LoadOptions, *, embeds: bool = False) -> None:
    """Raise a `ModelError` if loading a model would crash. Other errors are left to the real load.

    With `embeds`, the model is tried in an embedding context.
    """
    if (failure := _try([ModelSpec(files, options)], (), embeds=embeds)) and failure.is_crash:
        given = "these adapters and options" if options.lora_files else "these options"
        raise ModelError(
            f"Cannot load {files.paths[0]}: libllama crashes on it with {given} ({failure.reason})."
        )


def preflight_error(
    target: ModelSpec, layers: Sequence[HiddenLayer] = (), head: ModelSpec | None = None
) -> str | None:
    """Return why `target` cannot give the hidden states of `layers` or run `head`, or None.

    `target` itself must be known to load.
    """
    if not (failure := _try([target, head] if head else [target], layers)):
        return None
    if "layer input tensor is null" in failure.reason:
        numbers = ", ".join(str(layer) for layer in layers if isinstance(layer, int))
        architecture = target.files.architecture
        return f"libllama's {architecture} graph has no taps at layers {numbers}"
    return f"libllama crashes on it ({failure.reason})" if failure.is_crash else failure.reason


def projector_preflight_error(target: ModelSpec, path: Path) -> str | None:
    """Return why `target` cannot use the projector at `path`, or None if it can.

    `target` itself must be known to load. The child process loads the projector in full.
    """
    if not (failure := _try([target], (), path)):
        return None
    return f"libmtmd crashes on {path} ({failure.reason})" if failure.is_crash else failure.reason


class _PreflightFailure(NamedTuple):
    reason: str
    is_crash: bool


def _try(
    specs: Sequence[ModelSpec],
    layers: Sequence[HiddenLayer],
    projector: Path | None = None,
    *,
    embeds: bool = False,
) -> _PreflightFailure | None:
    """Try a target model and any draft head in a child process, unless they have passed before."""
    relevant = _RELEVANT_OPTIONS | {"pooling"} if embeds else _RELEVANT_OPTIONS
    task: dict[str, Any] = {
        "specs": [
            {
                "paths": [str(path.resolve()) for path in files.paths],
                "keywords": options.model_dump(mode="json", include=relevant),
            }
            for files, options in specs
        ],
        "layers": layers,
        "embeds": embeds,
        "projector": projector and str(projector.resolve()),
    }
    paths = [path for spec in specs for path in spec.files.paths]
    if projector:
        paths.append(projector)
    paths += [Path(each.path).expanduser() for each in specs[0].options.lora_files]
    stats = (path.stat() for path in paths if os.access(path, os.F_OK))
    versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats]
    fingerprint = json.dumps([task, versions, LLAMA_CPP_PYTHON], sort_keys=True)
    marker = cache_folder() / "checked" / hashlib.sha256(fingerprint.encode()).hexdigest()
    if os.access(marker, os.F_OK):
        return None
    try:
        call_in_child(partial(_load_in_child, **task))
    except ChildError as error:
        return _PreflightFailure(error.reason, error.is_crash)
    except PacelineError as error:
        return _PreflightFailure(str(error).removesuffix("."), is_crash=False)
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return None


def _load_in_child(
    specs: list[dict[str, Any]], layers: list[HiddenLayer], projector: str | None, embeds: bool
) -> None:
    """Create the model, contexts and projector as a real load would, but read no model weights."""

    def simulate(paths: list[str], keywords: Any, *, mtp: bool) -> tuple[Model, LoadOptions]:
        options = LoadOptions.parse({**keywords, "model": paths[0], "device": "none"})
        files = read_headers(list(map(Path, paths)))
        return Model(files, options, "stock", simulate=True, mtp=mtp or files.is_head), options

    model, options = simulate(**specs[0], mtp=False)
    if model.files.is_head:
        return  # its graph needs a target
    cells = min(options.max_batch_tokens, _MAX_CELLS)
    target = (
        EmbeddingContext(model, options, cells) if embeds else Context(model, options, cells, 1)
    )
    if layers:
        target.enable_hidden_states(layers)
    if loras := model.adapters.loras:
        target.set_adapters(model.adapters.scales([AdapterScale(each.id, 1.0) for each in loras]))
    if layers or loras:
        target.build_graph()
    if projector:
        from paceline.native.projector import Projector  # text models need no libmtmd

        Projector(Path(projector), model, options).self_test()
    for head in specs[1:]:
        HeadContext(*simulate(**head, mtp=True), target)
