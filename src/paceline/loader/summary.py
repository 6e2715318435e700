"""Describing a model from the header of its file, without loading it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from paceline.chat.dialect import Dialect
from paceline.chat.template import ChatTemplate, own_template
from paceline.errors import PacelineError
from paceline.model_files import split_paths
from paceline.native.header import ModelFiles, ModelKind, read_headers, read_metadata
from paceline.native.quantize import ALL_FILE_TYPES

_RANK_POOLING = 4  # LLAMA_POOLING_TYPE_RANK

Task = Literal["generation", "embedding", "reranking"]


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """What the header of a model's file says."""

    files: ModelFiles
    metadata: dict[str, Any]
    """The header's numbers and texts, without its arrays."""

    @classmethod
    def read(cls, path: Path) -> "ModelSummary":
        return cls(files=read_headers(split_paths(path)), metadata=read_metadata(path))

    @property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.files.tensors)

    @property
    def bytes_by_type(self) -> dict[str, int]:
        """The size of the weights of each ggml type, the largest first."""
        sizes = Counter[str]()
        for tensor in self.files.tensors:
            sizes[tensor.type_name] += tensor.bytes
        return dict(sizes.most_common())

    @property
    def quantization(self) -> str:
        """The file's type, such as Q4_K_M, or else the type of most of its weights."""
        number = self.metadata.get("general.file_type")
        names = [name for name, each in ALL_FILE_TYPES.items() if each == number]
        return next(iter(names or self.bytes_by_type), "")

    @property
    def context(self) -> int | None:
        """The number of tokens that the model was trained for."""
        return self.metadata.get(f"{self.files.architecture}.context_length")

    @property
    def task(self) -> Task:
        pooling = self.metadata.get(f"{self.files.architecture}.pooling_type")
        if pooling == _RANK_POOLING or self.files.find("cls.output."):
            return "reranking"
        return "embedding" if pooling or self.files.kind is ModelKind.EMBEDDING else "generation"

    @property
    def chat_template(self) -> str | None:
        key = "tokenizer.chat_template"
        templates = (self.metadata.get(each) for each in (key, f"{key}.tool_use"))
        return own_template(*(each if isinstance(each, str) else None for each in templates))

    def detect_dialect(self, source: str | None = None) -> Dialect | None:
        """Find what the template `source`, or the model's own, supports. None if it is unusable."""
        if not (source := source or self.chat_template):
            return None
        try:
            return Dialect.of(ChatTemplate(source, bos_token="", eos_token=""))
        except PacelineError:
            return None


def format_parameters(count: int) -> str:
    """Format a number of parameters as models' names do: "1.7B" or "135M"."""
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.0f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"
