"""Converting a safetensors model of the Llama or BERT family to GGUF, without torch."""

from paceline.models.convert.pipeline import convert

__all__ = ["convert"]
