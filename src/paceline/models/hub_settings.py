"""The environment's say on where the hub is and whether to use it, read at each call."""

import os


def hub_endpoint() -> str:
    chosen = os.environ.get("MODEL_ENDPOINT") or os.environ.get("HF_ENDPOINT")
    return (chosen or "https://huggingface.co").rstrip("/")


def offline_by_environment() -> bool:
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")
