"""A libllama context: the memory of several sequences, and passes over them."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import GenerationError, ModelError, ResourceError
from paceline.native.arrays import Logits, Tokens
from paceline.native.kernels import Hook, kernel_library
from paceline.native.library import bind, llama
from paceline.native.log import CapturedLog, capture_log
from paceline.native.memory import Memory
from paceline.native.model import Model
from paceline.native.params import context_params
from paceline.options import LoadOptions

_logits_address = bind("llama_get_logits", ctypes.c_void_p, ctypes.c_void_p)


class Span(NamedTuple):
    """Tokens that continue one sequence."""

    sequence: int
    start: int
    tokens: Tokens
    outputs: int
    """How many of the last tokens need logits."""


class MemoryUse(NamedTuple):
    model: int
    context: int
    compute: int


class Context:
    """Has at least `cells` cells, and gives up to `outputs` rows of logits in a pass. Recurrent
    state keeps `snapshots` earlier values, where the architecture can."""

    def __init__(
        self, model: Model, options: LoadOptions, cells: int, outputs: int, snapshots: int = 0
    ) -> None:
        self.model = model
        if model.runs_one_sequence:
            options = options.model_copy(update={"parallel": 1, "kv_unified": False})
        if model.scores_every_token:
            outputs = options.step_tokens
        self.options = options
        params = context_params(options, cells, outputs, snapshots)
        self._hook = Hook(model.kernels) if model.kernels else None
        if self._hook:
            params.cb_eval, params.cb_eval_user_data = self._hook.callback, self._hook.handle
        with capture_log() as log:
            self._handle = llama.llama_init_from_model(model.handle, params)
        if not self._handle:
            self.close()
            if any("alloc" in error for error in log.errors):
                raise ResourceError(
                    f"There is not enough memory for a context of {cells:,} tokens."
                )
            raise ModelError(f"Cannot run {model.files.paths[0]}: {log.reason}.")

        self.memory = Memory(self._handle)
        self.cells: int = llama.llama_n_ctx(self._handle)
        self.sequences: int = llama.llama_n_seq_max(self._handle)
        self.snapshots: int = llama.llama_n_rs_seq(self._handle)
        self.pass_tokens: int = llama.llama_n_ubatch(self._handle)
        self.pass_outputs: int = params.n_outputs_max
        self._has_run = False
        self._logits: Logits = np.empty((0, model.vocabulary.size), np.float32)
        self._logits_at = 0
        self._batch = _Batch(self.pass_tokens, self.sequences)

    @property
    def can_generate(self) -> bool:
        """False for embedding and diffusion models, which remember nothing between passes."""
        return self.memory.exists

    @property
    def inexact_reason(self) -> str | None:
        """Why a token's logits may depend on the rest of its pass, if they may."""
        if self.model.on_gpu:
            return "a GPU computes part of the model"
        if not self._hook:
            return "the stock kernels are in use"
        return self._hook.inexact_reason if self._has_run else "no pass has run yet to tell"

    def decode(self, spans: Sequence[Span]) -> list[Logits]:
        """Run one pass. Each span gets an array [outputs, vocabulary], valid until the next."""
        if not self.model.scores_every_token:
            return self._score(spans)
        whole = self._score([span._replace(outputs=len(span.tokens)) for span in spans])
        return [rows[len(rows) - span.outputs :] for rows, span in zip(whole, spans, strict=True)]

    def _score(self, spans: Sequence[Span]) -> list[Logits]:
        counts = [span.outputs for span in spans]
        assert sum(counts) <= self.pass_outputs
        self._run(llama.llama_decode, spans)
        rows = self._rows() if any(counts) else self._logits
        logits, first = [], 0
        for count in counts:
            logits.append(rows[first : first + count])
            first += count
        return logits

    def _rows(self) -> Logits:
        """libllama moves its buffer only when a pass needs a larger one."""
        address = _logits_address(self._handle)
        if address != self._logits_at:
            size = self.model.vocabulary.size
            memory = (ctypes.c_float * (self.pass_outputs * size)).from_address(address)
            self._logits = np.frombuffer(memoryview(memory), np.float32).reshape(-1, size)
            self._logits.flags.writeable = False
            self._logits_at = address
        return self._logits

    def encode(self, tokens: Tokens) -> None:
        """Give an encoder-decoder model the input that later passes attend to."""
        self._run(llama.llama_encode, [Span(0, 0, tokens, 0)])

    def _run(self, compute: Callable[[Any, Any], int], spans: Sequence[Span]) -> None:
        with CapturedLog() as log:
            status = compute(self._handle, self._batch.fill(spans))
        self._has_run = True
        if status != 0:
            reason = "its context is full" if status == 1 else log.reason
            raise GenerationError(f"The model failed in a pass: {reason}.")

    def warm_up(self) -> None:
        """Touch every weight once, so that the first request does not pay for it."""
        tokens = np.array([self.model.vocabulary.bos or 0], np.int32)
        if self.model.has_encoder:
            self.encode(tokens)
        self.decode([Span(0, 0, tokens, 1)])
        self.memory.clear()

    def host_memory(self) -> MemoryUse:
        sizes = (ctypes.c_size_t * 3)()
        kernel_library().c.paceline_host_memory(self._handle, sizes)
        return MemoryUse(*sizes)

    def close(self) -> None:
        if self._handle:
            llama.llama_free(self._handle)
        if self._hook:
            self._hook.close()
        self._handle = self._hook = None


class _Batch:
    """A `llama_batch` over numpy arrays."""

    def __init__(self, capacity: int, sequences: int) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._wants_logits = np.zeros(capacity, np.int8)
        self._id_counts = np.ones(capacity, np.int32)
        self._id_pointers = np.zeros(capacity, np.uintp)
        self._ids = np.arange(sequences, dtype=np.int32)
        self._id_addresses = [self._ids[i:].ctypes.data for i in range(sequences)]

        self._struct = llama.llama_batch()
        types = dict(llama.llama_batch._fields_)
        arrays: dict[str, Any] = {
            "token": self._tokens,
            "pos": self._positions,
            "logits": self._wants_logits,
            "n_seq_id": self._id_counts,
            "seq_id": self._id_pointers,
        }
        for field, array in arrays.items():
            setattr(self._struct, field, array.ctypes.data_as(types[field]))

    def fill(self, spans: Sequence[Span]) -> Any:
        end = 0
        for sequence, start, tokens, outputs in spans:
            begin, end = end, end + len(tokens)
            assert end <= len(self._tokens)
            self._tokens[begin:end] = tokens
            self._positions[begin:end] = np.arange(start, start + len(tokens))
            self._id_pointers[begin:end] = self._id_addresses[sequence]
            self._wants_logits[begin : end - outputs] = False
            self._wants_logits[end - outputs : end] = True
        self._struct.n_tokens = end
        return self._struct
