"""What quantizing and converting report."""

from dataclasses import dataclass, field
from pathlib import Path

from paceline.native.quantize import PlannedTensor


@dataclass(frozen=True)
class WrittenModel:
    """A GGUF model that has been written or, in a dry run, would be."""

    paths: list[Path]
    """One file, or its shards."""
    type: str
    tensors: list[PlannedTensor] = field(repr=False)
    needs_imatrix: bool = False
    """Only a dry run can end so."""

    @property
    def size_bytes(self) -> int:
        """That of the tensors. The files also hold the metadata."""
        return sum(tensor.size_bytes for tensor in self.tensors)
