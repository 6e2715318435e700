"""A context's KV cache and recurrent state, which llama.cpp together calls its memory."""

import weakref
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from paceline.errors import CacheError
from paceline.native.arrays import StateBytes
from paceline.native.library import bind, bind_holding_gil, llama
from paceline.native.log import CapturedLog

_remove = bind_holding_gil("llama_memory_seq_rm", c_bool, c_void_p, c_int32, c_int32, c_int32)
_state_signature = (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32)
_state_size = bind("llama_state_seq_get_size_ext", c_size_t, c_void_p, c_int32, c_uint32)
_get_state = bind("llama_state_seq_get_data_ext", *_state_signature)
_set_state = bind("llama_state_seq_set_data_ext", *_state_signature)
# These four are in libllama/kv_range.cpp.
_shift_obstacle = bind("paceline_kv_shift_obstacle", c_char_p, c_void_p)
_copy_range = bind("paceline_kv_range_copy", c_void_p, c_void_p, c_int32, c_int32, c_int32)
_append_range = bind("paceline_kv_range_append", c_bool, c_void_p, c_int32, c_void_p)
_free_range = bind("paceline_kv_range_free", None, c_void_p)


class KVRange:
    """A copy in RAM of some tokens' KV cells, and of the recurrent state after the last of them."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        weakref.finalize(self, _free_range, handle)


class Memory:
    """Edits, saves and loads the sequences in a context's KV cache and recurrent state.

    In the methods, `start` and `end` are positions, and an `end` of -1 means the end of the
    sequence. `partial` selects only the state that cannot be rolled back: the recurrent state, and
    the KV cells of sliding windows.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._handle = llama.llama_get_memory(context)
        self.exists = bool(self._handle)
        """False for encoders and diffusion models, which keep nothing between forward passes."""

    def remove(self, sequence: int, start: int = 0) -> bool:
        """Remove a sequence's positions from `start` on, and return whether libllama could.

        True does not mean that the rest is still usable; see `paceline.kv_cache.rollback`.
        """
        return bool(_remove(self._handle, sequence, start, -1))

    def share(self, source: int, target: int) -> None:
        """Add the KV cells of sequence `source` to `target`, uncopied in a unified cache."""
        llama.llama_memory_seq_cp(self._handle, source, target, -1, -1)

    @property
    def shift_obstacle(self) -> str | None:
        """Why this model's tokens cannot be moved to other positions, or None if they can."""
        obstacle: bytes | None = _shift_obstacle(self._context)
        return obstacle.decode() if obstacle else None

    def copy_range(self, sequence: int, start: int, distance: int) -> KVRange:
        """Copy a sequence from `start` on, with its positions and keys moved by `distance`.

        The sequence is unchanged. Only the last token's sliding window is copied.
        """
        assert not self.shift_obstacle
        with CapturedLog() as log:
            if not (handle := _copy_range(self._context, sequence, start, distance)):
                raise CacheError(f"The tokens cannot be shifted: {log.reason}.")
        return KVRange(handle)

    def append_range(self, sequence: int, copy: KVRange) -> None:
        """Append a copy to a sequence that ends where the copy begins.

        Its recurrent state replaces the sequence's. After a `CacheError`, roll the sequence back.
        """
        with CapturedLog() as log:
            if not _append_range(self._context, sequence, copy.handle):
                raise CacheError(f"The tokens cannot be shifted: {log.reason}.")

    def first_position(self, sequence: int) -> int:
        """Return the first position of a sequence that every layer still holds, or -1 if none."""
        return int(llama.llama_memory_seq_pos_min(self._handle, sequence))

    def length(self, sequence: int) -> int:
        """Return the position after a sequence's last token."""
        return int(llama.llama_memory_seq_pos_max(self._handle, sequence)) + 1

    def clear(self) -> None:
        llama.llama_memory_clear(self._handle, False)

    def state_bytes(self, sequence: int, *, partial: bool = False) -> int:
        return int(_state_size(self._context, sequence, partial))

    def save(self, sequence: int, *, partial: bool = False) -> StateBytes:
        state = np.empty(self.state_bytes(sequence, partial=partial), np.uint8)
        with CapturedLog() as log:
            if not _get_state(self._context, state.ctypes.data, len(state), sequence, partial):
                raise CacheError(f"libllama cannot save its state: {log.reason}.")
        return state

    def load(self, sequence: int, state: StateBytes, *, partial: bool = False) -> None:
        """Restore a sequence from `state`, which the method `save` gave. A failure empties it.

        With `partial`, only the recurrent and sliding-window state is replaced.
        """
        if not partial:
            self.remove(sequence)
        with CapturedLog() as log:
            bytes_read = _set_state(self._context, state.ctypes.data, len(state), sequence, partial)
        if not bytes_read or bytes_read != len(state):
            self.remove(sequence)
            raise CacheError(f"libllama cannot load the state: {log.reason}.")
