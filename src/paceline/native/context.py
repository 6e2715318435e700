"""Running forward passes in a libllama context."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import GenerationError, ModelError, ResourceError
from paceline.native import shortlist
from paceline.native.adapters import AdapterScales
from paceline.native.arrays import FloatArray, Logits, Tokens
from paceline.native.batch import Batch, Span
from paceline.native.devices import Device
from paceline.native.hidden_states import HiddenLayer, HiddenStateReader
from paceline.native.kernels import KernelHook, kernel_library
from paceline.native.library import bind, llama
from paceline.native.log import CapturedLog, capture_log
from paceline.native.memory import Memory
from paceline.native.model import Model
from paceline.native.params import context_params
from paceline.native.threadpool import thread_pool
from paceline.options import LoadOptions

_get_logits = bind("llama_get_logits", ctypes.c_void_p, ctypes.c_void_p)
_get_causal_attention = bind("llama_get_causal_attn", ctypes.c_bool, ctypes.c_void_p)
# llama_graph_reserve, which libllama exports only under its C++ name.
_reserve_graph = bind(
    "_Z19llama_graph_reserveP13llama_contextjjj",
    ctypes.c_void_p,
    ctypes.c_void_p,
    *[ctypes.c_uint32] * 3,
)


class ContextFullError(GenerationError):
    """A batch did not fit in the KV cache. The cache is unchanged."""


class MemoryUse(NamedTuple):
    """Bytes of weights, of KV cache and recurrent state, and of compute buffers."""

    model: int
    context: int
    compute: int


class Context:
    """A `llama_context`: runs forward passes over several sequences, and holds their KV cache.

    - `size` is the least number of KV cells, which all sequences share.
    - `outputs` is the most tokens that get logits in one forward pass.
    - `snapshots` is how many earlier recurrent states to keep for rollback, if the architecture
      can.
    - `is_drafter` lets a model with a large vocabulary compute logits only for its `shortlists`.
    """

    def __init__(
        self,
        model: Model,
        options: LoadOptions,
        size: int,
        outputs: int,
        snapshots: int = 0,
        *,
        is_drafter: bool = False,
    ) -> None:
        self.model = model
        if model.supports_only_one_sequence:
            options = options.model_copy(update={"parallel": 1, "kv_unified": False})
        if model.always_returns_all_logits:
            outputs = options.max_batch_tokens
        self.options = options
        params = context_params(options, size, outputs, snapshots)
        self._customize_params(params)
        self._hook = KernelHook(model.kernels, uses_gpu=model.on_gpu) if model.kernels else None
        if self._hook:
            params.cb_eval, params.cb_eval_user_data = self._hook.callback, self._hook.handle
        with capture_log() as log:
            self._handle = llama.llama_init_from_model(model.handle, params)
        if not self._handle:
            self.close()
            if any("alloc" in error for error in log.errors):
                raise ResourceError(f"There is not enough memory for a context of {size:,} tokens.")
            raise ModelError(f"Cannot run {model.files.paths[0]}: {log.reason}.")

        self.memory = Memory(self._handle)
        self.size: int = llama.llama_n_ctx(self._handle)
        self.sequences: int = llama.llama_n_seq_max(self._handle)
        self.snapshots: int = llama.llama_n_rs_seq(self._handle)
        self.max_batch_tokens: int = llama.llama_n_ubatch(self._handle)
        self.max_outputs: int = params.n_outputs_max
        self._threads: int = max(params.n_threads, params.n_threads_batch)
        self._has_run = False
        self._logits: Logits = np.empty((0, model.vocabulary.size), np.float32)
        self._logits_address = 0
        self._batch = Batch(self.max_batch_tokens, self.sequences)
        self._hidden_states = HiddenStateReader(self._handle, model)
        self._spans: Sequence[Span] = ()
        self._adapter_scales = AdapterScales()
        self.set_adapters(model.adapters.scales())
        self.shortlists = self._create_shortlists() if is_drafter else []
        """One for each sequence, or none if every token gets a logit."""

    def _create_shortlists(self) -> list[shortlist.Shortlist]:
        vocabulary = self.model.vocabulary.size
        if self.model.kernels_name == "stock" or vocabulary < shortlist.MIN_VOCABULARY:
            return []
        if self._hook:  # A simulated model has none.
            sizes = shortlist.FREQUENT_TOKENS, shortlist.CAPACITY
            self._hook.use_shortlists(vocabulary, *sizes, self.sequences)
        return [shortlist.Shortlist(vocabulary) for _ in range(self.sequences)]

    def _select_shortlists(self, spans: Sequence[Span]) -> None:
        assert self._hook
        # Some heads' graphs compute logits for all tokens, even when none are asked for.
        outputs = [span.outputs for span in spans]
        if not any(outputs):
            outputs = [len(span.tokens) for span in spans]
        self._hook.set_shortlists(
            [
                (span.sequence, count, self.shortlists[span.sequence].tokens)
                for span, count in zip(spans, outputs, strict=True)
                if count
            ]
        )

    def _customize_params(self, params: Any) -> None:
        """Let a subclass change the `llama_context_params` before the context is created."""

    @property
    def output_width(self) -> int:
        """The number of floats in one token's output: its logits, or its embedding."""
        return self.model.vocabulary.size

    @property
    def can_generate(self) -> bool:
        """False for embedding and diffusion models, which have no KV cache to generate with."""
        return self.memory.exists

    @property
    def inexact_reason(self) -> str | None:
        """Why a token's logits may depend on the rest of its batch, or None if they cannot."""
        if self.model.on_worker:
            return "an RPC worker computes part of the model"
        if self.model.on_gpu:
            return "a GPU computes part of the model"
        if not self._hook:
            return "the stock kernels are in use"
        return self._hook.inexact_reason if self._has_run else "no pass has run yet to tell"

    def set_adapters(self, adapter_scales: AdapterScales) -> None:
        """Set the adapter scales for later forward passes. Existing KV cells are not recomputed."""
        if adapter_scales != self._adapter_scales:
            # A failure may leave a mix of old and new scales, so the next call must apply its own.
            self._adapter_scales = AdapterScales()
            self.model.adapters.apply(self._handle, adapter_scales)
            self._adapter_scales = adapter_scales

    def _is_causal(self) -> bool:
        return bool(_get_causal_attention(self._handle))

    def set_causal(self, is_causal: bool) -> None:
        """Switch between causal and bidirectional attention for later forward passes."""
        llama.llama_set_causal_attn(self._handle, is_causal)

    def decode(self, spans: Sequence[Span]) -> list[Logits]:
        """Run a forward pass, and return each span's logits with the shape [outputs, vocabulary].

        The arrays are views of libllama's buffer, and are valid only until the next forward pass.
        """
        if not self.model.always_returns_all_logits:
            return self._decode_spans(spans)
        logits = self._decode_spans([span._replace(outputs=len(span.tokens)) for span in spans])
        return [rows[len(rows) - span.outputs :] for rows, span in zip(logits, spans, strict=True)]

    def _decode_spans(self, spans: Sequence[Span]) -> list[Logits]:
        outputs = 0
        for span in spans:
            outputs += span.outputs
        assert outputs <= self.max_outputs
        self._decode(spans)
        rows = self._logits_buffer() if outputs else self._logits
        logits, first = [], 0
        for span in spans:
            logits.append(rows[first : first + span.outputs])
            first += span.outputs
        return logits

    def _decode(self, spans: Sequence[Span]) -> None:
        if self.shortlists:
            self._select_shortlists(spans)
        media = spans[0].media
        is_non_causal = media and not media.is_causal
        self._run(self._decode_non_causal if is_non_causal else llama.llama_decode, spans)

    def _decode_non_causal(self, handle: Any, batch: Any) -> int:
        was_causal = self._is_causal()
        self.set_causal(False)
        status: int = llama.llama_decode(handle, batch)
        self.set_causal(was_causal)
        return status

    def _logits_buffer(self) -> Logits:
        """Return a view of libllama's logits, which is reused until libllama moves the buffer."""
        address = _get_logits(self._handle)
        if address != self._logits_address:
            size = self.model.vocabulary.size
            memory = (ctypes.c_float * (self.max_outputs * size)).from_address(address)
            self._logits = np.frombuffer(memoryview(memory), np.float32).reshape(-1, size)
            self._logits.flags.writeable = False
            self._logits_address = address
        return self._logits

    def encode(self, tokens: Tokens) -> None:
        """Run an encoder-decoder model's encoder on the input that the decoder will attend to."""
        self._run(llama.llama_encode, [Span(0, 0, tokens, 0)])

    def _run(self, compute: Callable[[Any, Any], int], spans: Sequence[Span]) -> None:
        # The logits are wrong if a mapped file changes before or during the forward pass.
        if self.model.is_mapped:
            self.model.open_files.check()
        with thread_pool.lock, CapturedLog() as log:
            thread_pool.attach(self._handle, self._threads)
            status = compute(self._handle, self._batch.fill(spans))
            if self.model.on_gpu:  # It works asynchronously, and callers time their passes.
                llama.llama_synchronize(self._handle)
        if self.model.is_mapped:
            self.model.open_files.check()
        self._has_run, self._spans = True, spans
        if status == 1:
            raise ContextFullError("The model failed in a forward pass: its context is full.")
        if status != 0:
            raise GenerationError(f"The model failed in a forward pass: {log.reason}.")

    def enable_hidden_states(self, layers: Sequence[HiddenLayer]) -> None:
        """Keep the hidden states of `layers` in later forward passes.

        Run a preflight first, since libllama aborts if the model's graph does not provide one.
        """
        self._hidden_states.enable(layers)

    def hidden_states(self, sequence: int, layers: Sequence[HiddenLayer]) -> FloatArray:
        """Copy a sequence's hidden states from the latest forward pass, with `layers` concatenated.

        There is a row for each of its tokens or, with "mtp-outputs", for each that had logits.
        """
        tokens = outputs = 0
        for span in self._spans:
            tokens, outputs = tokens + len(span.tokens), outputs + span.outputs
            if span.sequence == sequence:
                count = span.outputs if "mtp-outputs" in layers else len(span.tokens)
                return self._hidden_states.read(layers, count, tokens, outputs)
        raise LookupError(f"Sequence {sequence} was not in the latest forward pass.")

    def has_mtp_rows(self) -> bool:
        """Whether the model's graph produces the hidden states that an MTP head reads.

        Call it on an empty context, after enabling them. A graph without them leaves zeros.
        """
        self.warm_up()
        return bool(self.hidden_states(0, ["mtp-outputs"]).any())

    def build_graph(self) -> None:
        """Build the compute graph without running it, to trigger any assertion in a preflight."""
        tokens = outputs = self.sequences
        _reserve_graph(self._handle, tokens, self.sequences, outputs)

    def warm_up(self) -> None:
        """Run one token to page in and repack the weights, so that the first request need not."""
        tokens = np.array([self.model.vocabulary.bos or 0], np.int32)
        if self.model.has_encoder:
            self.encode(tokens)
        self.decode([Span(0, 0, tokens, 1)])
        self.memory.clear()

    def memory_use(self, device: Device | None = None) -> MemoryUse:
        """Return the bytes that the context and its model use on `device`, or for None in RAM."""
        sizes = (ctypes.c_size_t * 3)()
        kernel_library().c.paceline_memory_use(self._handle, device and device.handle, sizes)
        return MemoryUse(*sizes)

    def close(self) -> None:
        if self._handle:
            llama.llama_free(self._handle)
        if self._hook:
            self._hook.close()
        self._handle = self._hook = None
