"""Describing a model in the formats of /api/tags, /api/show and /api/ps."""

import hashlib
import json
import math
import time
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from paceline.hub.ollama import Modelfile
from paceline.loader.summary import ModelSummary, format_parameters
from paceline.runtime.info import ModelInfo
from paceline.server.wire import Json

_NEVER = datetime(2318, 1, 1, tzinfo=UTC)  # Ollama too gives a date three centuries ahead


def read_summary(path: Path) -> ModelSummary:
    """Read a model's header, unless it has been read since the file last changed."""
    return _read_summary(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=256)
def _read_summary(path: Path, modified: int) -> ModelSummary:
    return ModelSummary.read(path)


def format_listing(name: str, summary: ModelSummary) -> Json:
    """Format a model's entry in /api/tags. Its digest stands for the file's path and version."""
    files = summary.files
    modified = files.paths[0].stat().st_mtime
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(modified, UTC).isoformat(),
        "size": sum(path.stat().st_size for path in files.paths),
        "digest": hashlib.sha256(ascii((files.paths, modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": files.architecture,
            "families": [files.architecture],
            "parameter_size": format_parameters(summary.parameters),
            "quantization_level": summary.quantization,
        },
    }


def format_running(name: str, info: ModelInfo, resident_bytes: int, seconds_left: float) -> Json:
    """Format a loaded model's entry in /api/ps. On a GPU, its sizes are those of the weights."""
    expires = _NEVER
    if math.isfinite(seconds_left):
        expires = datetime.fromtimestamp(time.time() + seconds_left, UTC)
    is_on_gpu = info.device == "gpu"
    try:
        listing = format_listing(name, read_summary(info.path))
    except FileNotFoundError:  # A model goes on running after its file is deleted.
        listing = {"name": name, "model": name}
    return listing | {
        "size": info.weight_bytes if is_on_gpu else resident_bytes,
        "size_vram": info.weight_bytes if is_on_gpu else 0,
        "expires_at": expires.isoformat(),
        "context_length": info.ctx_size,
    }


def format_details(
    summary: ModelSummary, modelfile: Modelfile, *, takes_images: bool, template: str | None = None
) -> Json:
    """Format the response of /api/show. `template` replaces the file's chat template."""
    listing, template = format_listing("", summary), template or summary.chat_template
    capabilities = ["embedding"]
    if summary.task == "generation":
        # A model without a tool-call format of its own gets Paceline's generic one.
        capabilities = ["completion", "tools"]
        if (dialect := summary.detect_dialect(template)) and dialect.reasoning:
            capabilities.append("thinking")
        if takes_images:
            capabilities.append("vision")
        if "tokenizer.ggml.fim_pre_token_id" in summary.metadata:
            capabilities.append("insert")
    model_info = {
        key: value
        for key, value in summary.metadata.items()
        if not key.startswith(("tokenizer.chat_template", "tokenizer.huggingface"))
        and (not isinstance(value, float) or math.isfinite(value))
    }
    parameters = (
        f"{name} {json.dumps(each)}"
        for name, value in modelfile.parameters.items()
        for each in (value if isinstance(value, list) else [value])
    )
    return {
        "modified_at": listing["modified_at"],
        "details": listing["details"],
        "template": template or "",
        "system": modelfile.system,
        "parameters": "\n".join(parameters),
        "capabilities": capabilities,
        "model_info": model_info | {"general.parameter_count": summary.parameters},
    }
