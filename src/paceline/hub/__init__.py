"""Turning a model's name into a GGUF file on this machine, by downloading or converting it.

`resolve` is the place to start reading. Resolving a model that is already cached must stay quick,
so the modules that use the network (`client`, `download`) and the converter are imported only
inside the functions that need them.
"""

from paceline.hub.heads import resolve_heads
from paceline.hub.manage import CachedModel, list_models, pull
from paceline.hub.projectors import resolve_projector
from paceline.hub.resolve import locate_model, resolve_model
from paceline.model_files import split_paths

__all__ = [
    "CachedModel",
    "list_models",
    "locate_model",
    "pull",
    "resolve_heads",
    "resolve_model",
    "resolve_projector",
    "split_paths",
]
