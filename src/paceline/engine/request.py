"""A request inside the engine: its tokens, its slot, and the reply that it is building."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from paceline.engine.counters import Counters
from paceline.engine.output import OutputBuilder
from paceline.engine.results import Canvas, Chunk, FinishReason, Reply, Stats, StopReason, Timing
from paceline.kv_cache.conversation import CacheQuery, Slot
from paceline.kv_cache.disk import DiskLookup
from paceline.native.adapters import AdapterScales
from paceline.native.arrays import Logits, Tokens
from paceline.native.context import Context
from paceline.native.token_ids import position_after, without_media
from paceline.sampling.sampler import Sampler
from paceline.speculative.chain import DraftLimits

if TYPE_CHECKING:
    from paceline.native.projector import MediaChunk

logger = logging.getLogger(__name__)

Event: TypeAlias = Chunk | Exception
Listener: TypeAlias = Callable[[Event], None]
"""A callback for a request's chunks, run on the compute thread.

Its last call gets an error, or the chunk that has the whole reply.
"""

_FINISH_REASONS: dict[StopReason, FinishReason] = {
    "eos": "stop",
    "word": "stop",
    "limit": "length",
    "time": "length",
    "context": "length",
    "cancelled": "cancelled",
}
_UNLIMITED = 2**31 - 1
# A rollback can leave tokens of the reply to be computed again. With more than this many, the
# request counts as prefilling: it gets no draft, so its next forward pass clears them for good.
_MAX_PENDING_WHILE_DECODING = 16


class PlacedMedia(NamedTuple):
    """A chunk of an image or of audio, and the index of its first token in the prompt."""

    start: int
    chunk: "MediaChunk"

    @property
    def end(self) -> int:
        return self.start + self.chunk.num_tokens


class TokenizedPrompt(NamedTuple):
    """A prompt's token ids. Media tokens have negative ids: see `native.token_ids`."""

    ids: Tokens
    media: Sequence[PlacedMedia] = ()
    logprobs_start: int = 1
    """The index of the first token that gets a logprob, if prompt logprobs are asked for."""


class ContextShift(NamedTuple):
    """How to make room in a full context: keep the first `kept` tokens, drop the next `dropped`."""

    kept: int
    dropped: int


class Request:
    """One generation request, from its tokenized prompt to its reply.

    As in vLLM, a request has tokens, of which the first `num_computed_tokens` are in the KV cache,
    and each step narrows the gap. There are two views of those tokens:

    - `tokens` is the text of the prompt and the reply. Samplers and drafters see this.
    - `context_tokens` is what the KV cache is to hold. It has the tokens of images and audio too,
      and lacks those that a context shift has dropped.
    """

    def __init__(
        self,
        prompt: TokenizedPrompt,
        *,
        max_tokens: int,
        ctx_size: int,
        sampler: Sampler,
        output: OutputBuilder,
        draft_limits: DraftLimits,
        cache_query: CacheQuery,
        adapter_scales: AdapterScales,
        shift: ContextShift | None,
        encoder_input: Tokens | None,
        listener: Listener,
        streams: bool,
        reports_progress: bool,
        unenforced: tuple[str, ...],
        tenant: str,
    ) -> None:
        self.sampler = sampler
        self.draft_limits = draft_limits
        self.cache_query = cache_query
        self.adapter_scales = adapter_scales
        self.encoder_input = encoder_input
        self.tenant = tenant
        """Identifies the request's API key."""
        self._ctx_size, self._shift = ctx_size, shift
        self._output = output
        self._listener = listener
        self._streams = streams
        self._reports_progress = streams and reports_progress
        self._unenforced = unenforced

        self._prompt, self._media, self._logprobs_start = prompt
        text = without_media(self._prompt)
        self.num_prompt_tokens = len(self._prompt)
        """The number of tokens in the prompt, including those of images and audio."""
        self.prompt_length = self._length = len(text)
        """The number of text tokens in the prompt, excluding those of images and audio."""
        self._num_media_tokens = self.num_prompt_tokens - len(text)
        self._num_dropped_tokens = 0
        room = (_UNLIMITED if shift else ctx_size) - self.num_prompt_tokens
        is_limited = 0 <= max_tokens <= room
        self._max_length = len(text) + (max_tokens if is_limited else room)
        self._reason_at_max_length: StopReason = "limit" if is_limited else "context"
        self._set_buffer(np.empty(min(self._max_length, ctx_size), np.int32))
        self._buffer[: len(text)] = text

        self.slot: Slot | None = None
        self.disk_lookup = DiskLookup()
        self.is_paused = False
        """Whether the client has fallen behind the stream, so that the request is not scheduled."""
        self.runs_alone = False
        """Whether the request gets the next batch to itself, because its last batch failed."""
        self.has_ended = False
        """Whether the engine has removed the request, and told its listener."""
        self.stop_reason: StopReason | None = None
        self.error: Exception | None = None

        self.counters = Counters()
        self._last_sequence: int | None = None
        self._requests_in_passes = 0
        self._inexact_kv_reason = "a media encoder read part of its prompt" if self._media else None
        self._started_at: float | None = None
        self._first_token_at = self._last_token_at = 0.0

    # What drafters see: the members of `DraftRequest`.

    @property
    def tokens(self) -> Tokens:
        return self._read_only_buffer[: self._length]

    @property
    def remaining(self) -> int:
        return self._max_length - self._length

    @property
    def longest_draft(self) -> int:
        return self.draft_limits.n_max

    @property
    def sequence(self) -> int:
        assert self.slot
        return self.slot.sequence

    @property
    def scope(self) -> str:
        return self.cache_query.scope

    # What the scheduler asks.

    @property
    def context_tokens(self) -> Tokens:
        return self.as_cached(self.tokens)

    @property
    def lookup_tokens(self) -> Tokens:
        """The tokens to look up in the prefix cache. The last is the first that needs logits."""
        end = self._logprobs_start if self._lacks_prompt_logprobs else None
        return self.context_tokens[:end]

    @property
    def context_length(self) -> int:
        return self._length + self._num_media_tokens - self._num_dropped_tokens

    @property
    def num_computed_tokens(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def num_pending_tokens(self) -> int:
        return self.context_length - self.num_computed_tokens

    @property
    def tokens_until_full(self) -> int:
        """How many more tokens the request can generate before it ends or shifts its context."""
        return min(self._max_length - self._length, self._ctx_size - self.context_length)

    @property
    def is_decoding(self) -> bool:
        has_generated = self._length > self.prompt_length
        return has_generated and self.num_pending_tokens <= _MAX_PENDING_WHILE_DECODING

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether the next tokens to compute all need logits, for the prompt's logprobs."""
        return self._lacks_prompt_logprobs and self.num_computed_tokens >= self._logprobs_start - 1

    @property
    def _lacks_prompt_logprobs(self) -> bool:
        known = self._output.prompt_logprobs
        return known is not None and self._logprobs_start + len(known) < self.prompt_length

    @property
    def is_finished(self) -> bool:
        return self.stop_reason is not None or self.error is not None

    @property
    def next_media(self) -> PlacedMedia | None:
        """The media chunk that the next token to compute belongs to, or None if that is text."""
        media = self._first_uncomputed_media() if self._media else None
        return media if media and media.start <= self.num_computed_tokens else None

    @property
    def max_chunk_tokens(self) -> int:
        """How many pending tokens can share a batch: a run of text, or one media chunk.

        The tokens that need logits for prompt logprobs begin a chunk of their own.
        """
        if self._lacks_prompt_logprobs and not self.needs_prompt_logprobs:
            return self._logprobs_start - 1 - self.num_computed_tokens
        media = self._first_uncomputed_media() if self._media else None
        if not media:
            return self.num_pending_tokens
        computed = self.num_computed_tokens
        return (media.start if computed < media.start else media.end) - computed

    def as_cached(self, tokens: Tokens) -> Tokens:
        """Convert text `tokens`, which may end in a draft, to the tokens for the KV cache.

        As in `context_tokens`, media tokens are added, and those dropped by a context shift go.
        """
        if self._media:
            tokens = np.concatenate([self._prompt, tokens[self.prompt_length :]])
        if not self._num_dropped_tokens or not self._shift:
            return tokens
        kept = self._shift.kept
        return np.concatenate([tokens[:kept], tokens[kept + self._num_dropped_tokens :]])

    def position(self, index: int) -> int:
        """The RoPE position of `context_tokens[index]`. With M-RoPE, an image takes fewer."""
        return position_after(self._prompt, index) if self._media else index

    def _first_uncomputed_media(self) -> PlacedMedia | None:
        return next((each for each in self._media if each.end > self.num_computed_tokens), None)

    # What the scheduler and the engine tell it.

    def start(self, slot: Slot, started_at: float) -> None:
        """Start running in `slot`, for the first time or after a preemption."""
        self.slot, self._last_sequence = slot, slot.sequence
        self.record_reuse(0)
        if self._started_at is None:
            self._started_at = started_at
            self.counters.totals["cached_tokens"] = self.num_computed_tokens
            self.report_prefill_progress()

    def leave_slot(self) -> None:
        self._count_prompt_tokens()
        self.slot = None
        if self.sampler.constraint:
            self.sampler.constraint.release()

    def record_reuse(self, num_shifted_tokens: int) -> None:
        """Count tokens that were reused by KV shifting, and note if the reuse is inexact."""
        assert self.slot
        if self.slot.moved_from is not None:
            self._inexact_kv_reason = "part of its context was reused by KV shifting"
        elif self.slot.is_foreign:
            self._inexact_kv_reason = "another build computed its cached prompt"
        if num_shifted_tokens and self._length == self.prompt_length:
            self.counters.totals["cached_tokens"] += num_shifted_tokens
            self.counters.totals["moved_tokens"] += num_shifted_tokens
            self._count_prompt_tokens()

    def shift_if_full(self) -> ContextShift | None:
        """If the context is full and may be shifted, drop tokens and return the shift to make."""
        if not self._shift or self.context_length < self._ctx_size:
            return None
        self._num_dropped_tokens += self._shift.dropped
        self.counters.totals["dropped_tokens"] = self._num_dropped_tokens
        return self._shift

    def report_prefill_progress(self) -> None:
        """Count the prompt tokens computed so far, and stream the count if that was asked for."""
        self._count_prompt_tokens()
        if self._reports_progress:
            timing = self._timing(time.perf_counter())
            self._send(Chunk(text="", token_ids=[], logprobs=None, timing=timing))

    def take_prompt_logprobs(self, start: int, logits: Logits) -> Logits:
        """Record prompt logprobs from `logits`, whose first row is for prompt position `start`.

        Returns the row to sample the first token from if the prefill is complete, or else no rows.
        """
        known = self._output.prompt_logprobs
        assert known is not None
        last = self.prompt_length - 1
        # After a preemption, the first rows have been recorded already.
        for index in range(self._logprobs_start - 1 + len(known), min(start + len(logits), last)):
            self._output.add_prompt_token(int(self.tokens[index + 1]), logits[index - start])
        return logits[last - start :] if self.remaining else logits[:0]

    def sample_next(self, logits: Logits) -> int:
        """Sample the next token from one row of logits, append it, and return it."""
        token = self.sampler.choose(logits, self.tokens)
        if self._output.reports_sampled_probabilities:
            logits = self.sampler.last_logits(len(logits))
        self.append_token(token, logits)
        return token

    def append_token(self, token: int, logits: Logits) -> None:
        """Append a token to the reply, and set `stop_reason` if the token ends it."""
        if self._length == len(self._buffer):
            self._set_buffer(np.resize(self._buffer, 2 * self._length))
        self._buffer[self._length] = token
        self._length += 1
        self.stop_reason = self._output.add(token, logits)
        if not self.stop_reason and not self.remaining:
            self.stop_reason = self._reason_at_max_length

    def send_canvas(self, canvas: Canvas) -> None:
        """Stream a diffusion model's partly masked reply."""
        if self._streams:
            timing = self._timing(time.perf_counter())
            self._send(Chunk(text="", token_ids=[], logprobs=None, timing=timing, canvas=canvas))

    def end_step(self, requests_in_pass: int, drafters: Sequence[tuple[str, ...]]) -> None:
        """Stream the step's new text. `drafters` names the proposers of each accepted token."""
        self._requests_in_passes += requests_in_pass
        self._output.record_drafters(drafters)
        self._last_token_at = time.perf_counter()
        self._first_token_at = self._first_token_at or self._last_token_at
        if self._streams and not self.is_finished:
            for chunk in self._output.next_chunks(self._timing(self._last_token_at)):
                self._send(chunk)

    def finish(self, context: Context) -> None:
        """Send the listener the last event: the whole reply, or the error."""
        self.has_ended = True
        try:
            if not self.error:
                self._send_reply(context)
        except Exception as error:
            self.error = error
        if self.error:
            self._listener(self.error)

    def _set_buffer(self, buffer: Tokens) -> None:
        self._buffer, self._read_only_buffer = buffer, buffer.view()
        self._read_only_buffer.flags.writeable = False

    def _count_prompt_tokens(self) -> None:
        """Count the prompt tokens computed so far, so a cancelled prefill does not look fast."""
        if self._length == self.prompt_length:
            count = min(self.num_computed_tokens, self.num_prompt_tokens)
        elif self.encoder_input is None:
            count = self.num_prompt_tokens
        else:
            count = len(self.encoder_input)
        self.counters.totals["prompt_tokens"] = max(self.counters.totals["prompt_tokens"], count)

    def _timing(self, now: float) -> Timing:
        return Timing(
            **self.counters.fields(),
            prompt_seconds=(self._first_token_at or now) - (self._started_at or now),
            decode_seconds=self._last_token_at - self._first_token_at,
            slot=self._last_sequence,
        )

    def _send(self, chunk: Chunk) -> None:
        """Send a chunk to the listener. If the listener raises, only this request fails."""
        try:
            if not self.error:
                self._listener(chunk)
        except Exception as error:
            self.error = error

    def _send_reply(self, context: Context) -> None:
        assert self.stop_reason
        steps = self.counters.totals["decode_steps"]
        stats = Stats(
            **vars(self._timing(time.perf_counter())),
            average_concurrency=self._requests_in_passes / max(1, steps),
            stop_reason=self.stop_reason,
            stopping_word=self._output.stopping_word,
            device="gpu" if context.model.on_gpu else "cpu",
            inexact_reason=context.inexact_reason or self._inexact_reason(),
        )
        reply = Reply(
            text=self._output.finish(),
            token_ids=self._output.token_ids,
            logprobs=self._output.logprobs,
            prompt_logprobs=self._output.prompt_logprobs,
            unenforced=self._unenforced,
            finish_reason=_FINISH_REASONS[self.stop_reason],
            seed=self.sampler.seed,
            stats=stats,
            schema_type=self._output.schema_type,
        )
        for chunk in self._output.next_chunks(stats, reply):
            self._send(chunk)
        if stats.drafts:
            rates = (f"{each.accepted}/{each.offered}" for each in stats.acceptance_by_position)
            logger.debug("Accepted by position: %s", " ".join(rates))

    def _inexact_reason(self) -> str | None:
        constraint = self.sampler.constraint
        if constraint and constraint.budget and constraint.budget.was_interrupted:
            return "its thinking was ended from outside"
        return "a time limit ended it" if self.stop_reason == "time" else self._inexact_kv_reason
