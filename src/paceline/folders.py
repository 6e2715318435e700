"""Where Paceline keeps files of its own."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The root of everything that Paceline can make again. It may not exist yet."""
    if chosen := os.environ.get("PACELINE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paceline"
