"""The tokens of one pass, as libllama takes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.native.arrays import Rows, Tokens
from paceline.native.library import llama

_FIELD_TYPES = dict(llama.llama_batch._fields_)
_SECTIONS = 4  # of an M-RoPE position


class MediaRows(NamedTuple):
    """What stands in for tokens where a prompt has an image or audio."""

    rows: Rows
    positions: NDArray[np.int32]
    """[sections, rows]"""
    is_causal: bool


class Span(NamedTuple):
    """Tokens that continue one sequence."""

    sequence: int
    start: int
    tokens: Tokens
    outputs: int
    """How many of the last tokens need logits."""
    media: MediaRows | None = None
    """A span that has them is alone in its pass."""


class Batch:
    """A `llama_batch` over numpy arrays."""

    def __init__(self, capacity: int, sequences: int) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(_SECTIONS * capacity, np.int32)
        self._wants_logits = np.zeros(capacity, np.int8)
        self._id_counts = np.ones(capacity, np.int32)
        self._id_pointers = np.zeros(capacity, np.uintp)
        self._ids = np.arange(sequences, dtype=np.int32)
        self._id_addresses = [self._ids[i:].ctypes.data for i in range(sequences)]
        self._rows: Rows | None = None

        self._struct = llama.llama_batch()
        self._point(
            token=self._tokens,
            pos=self._positions,
            logits=self._wants_logits,
            n_seq_id=self._id_counts,
            seq_id=self._id_pointers,
        )

    def fill(self, spans: Sequence[Span]) -> Any:
        end = 0
        for sequence, start, tokens, outputs, _ in spans:
            begin, end = end, end + len(tokens)
            assert end <= len(self._tokens)
            self._tokens[begin:end] = tokens
            self._positions[begin:end] = np.arange(start, start + len(tokens))
            self._id_pointers[begin:end] = self._id_addresses[sequence]
            self._wants_logits[begin : end - outputs] = False
            self._wants_logits[end - outputs : end] = True
        self._struct.n_tokens = end
        if self._rows is not None:
            assert len(self._rows) == end
            # Without tokens, M-RoPE takes the sections time, y, x and one that stays 0.
            self._positions[end : 3 * end] = np.tile(self._positions[:end], 2)
            self._positions[3 * end : 4 * end] = 0
        return self._with_media(media) if (media := spans[0].media) else self._struct

    def _with_media(self, media: MediaRows) -> Any:
        self._positions[: media.positions.size] = media.positions.ravel()
        struct = llama.llama_batch.from_buffer_copy(self._struct)
        struct.token, struct.embd = None, media.rows.ctypes.data_as(_FIELD_TYPES["embd"])
        return struct

    def carry(self, rows: Rows, *, with_tokens: bool) -> None:
        """Until the next call, each token comes with a row, or is replaced by it."""
        self._rows = np.ascontiguousarray(rows, np.float32) if len(rows) else None
        self._point(token=self._tokens if with_tokens else None, embd=self._rows)

    def _point(self, **arrays: Any) -> None:
        for field, array in arrays.items():
            pointer = None if array is None else array.ctypes.data_as(_FIELD_TYPES[field])
            setattr(self._struct, field, pointer)
