"""Trying a file in a child process first, since libllama aborts on some that are malformed.

The child builds the model and its graph without reading a weight. A file that has passed is
remembered, so only its first load pays for this.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from paceline.errors import ModelError, PacelineError
from paceline.folders import cache_folder
from paceline.native.context import Context
from paceline.native.header import ModelFiles, read_headers
from paceline.native.library import llama
from paceline.native.model import Model
from paceline.options import LoadOptions

# The options that change what is read from the file, or which graph is built.
_RELEVANT = {
    "override_kv",
    "cache_type_k",
    "cache_type_v",
    "flash_attn",
    "swa_full",
    "kv_unified",
    "parallel",
    "batch_size",
    "ubatch_size",
}
_MOST_CELLS = 2**16
_CHILD = (
    "import json, sys; task = json.load(sys.stdin); sys.path[:] = task.pop('python_path');"
    f"from {__name__} import _perform; _perform(**task)"
)
_SOURCE_LINE = re.compile(r"^\S+\.(?:c|cpp|h):\d+: |^\s*what\(\):\s*")


def rehearse(files: ModelFiles, options: LoadOptions) -> None:
    """Raise if loading `files` would end the process."""
    task = {
        "paths": [str(path.resolve()) for path in files.paths],
        "keywords": options.model_dump(mode="json", include=_RELEVANT),
    }
    versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in map(os.stat, files.paths)]
    identity = json.dumps([task, versions, llama.__version__], sort_keys=True)
    passed = cache_folder() / "checked" / hashlib.sha256(identity.encode()).hexdigest()
    if os.access(passed, os.F_OK):
        return
    child = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD],
        input=json.dumps({**task, "python_path": list(map(str, sys.path))}).encode(),
        capture_output=True,
        env={**os.environ, "GGML_NO_BACKTRACE": "1"},
    )
    if child.returncode < 0:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        reason = _SOURCE_LINE.sub("", lines[-1]) if lines else f"signal {-child.returncode}"
        raise ModelError(
            f"Cannot load {files.paths[0]}: libllama crashes on it with these options ({reason})."
        )
    if child.returncode == 0:
        with contextlib.suppress(OSError):  # a full or read-only cache only costs time
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()


def _perform(paths: list[str], keywords: dict[str, object]) -> None:
    options = LoadOptions.parse({**keywords, "model": paths[0], "device": "none"})
    try:
        model = Model(read_headers(list(map(Path, paths))), options, "stock", simulate=True)
        Context(model, options, cells=min(options.step_tokens, _MOST_CELLS), outputs=1)
    except PacelineError:
        sys.exit(1)  # the parent will meet the same error, and survive it
