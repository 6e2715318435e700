"""Turning generated tokens into a reply's text, logprobs and streamed chunks."""

import time
from collections.abc import Iterator, Sequence

from paceline.engine.results import Chunk, Reply, StopReason, Timing
from paceline.native.arrays import Logits
from paceline.options import RequestOptions
from paceline.sampling import logprobs
from paceline.sampling.detokenizer import IncrementalDetokenizer, IndentRule
from paceline.sampling.vocabulary import OutputVocabulary


class OutputBuilder:
    """Collects one reply's tokens, detokenizes them, and checks the stop conditions."""

    def __init__(
        self, vocabulary: OutputVocabulary, options: RequestOptions, *, streams: bool
    ) -> None:
        self._output_vocabulary = vocabulary
        self._options = options
        self._chunk_per_token = streams and options.chunk_per_token
        self._detokenizer = IncrementalDetokenizer(options.stop)
        self._indent = IndentRule(options.n_indent) if options.n_indent else None
        self._texts: list[str] = []  # one for each token, and one more at the end
        self._drafters: list[tuple[str, ...]] = []
        self._num_sent_tokens = 0
        self._first_token_at = 0.0
        self._hit_indent_limit = False
        self.token_ids: list[int] = []
        self.logprobs: list[logprobs.TokenLogprob] | None = (
            [] if options.logprobs or options.top_logprobs else None
        )
        self.prompt_logprobs: list[logprobs.TokenLogprob] | None = (
            [] if options.prompt_logprobs else None
        )
        self.reports_sampled_probabilities = options.post_sampling_probs
        self.schema_type = options.schema_type

    @property
    def stopping_word(self) -> str | None:
        return None if self._hit_indent_limit else self._detokenizer.stopped_by

    def add_prompt_token(self, token: int, logits: Logits) -> None:
        assert self.prompt_logprobs is not None
        alternatives, vocabulary = self._options.top_logprobs, self._output_vocabulary.vocabulary
        self.prompt_logprobs.append(logprobs.token_logprob(logits, token, alternatives, vocabulary))

    def add(self, token: int, logits: Logits) -> StopReason | None:
        """Add a generated token to the reply, and return the stop reason if it ends the reply."""
        vocabulary, options = self._output_vocabulary.vocabulary, self._options
        self.token_ids.append(token)
        if self.logprobs is not None:
            self.logprobs.append(
                logprobs.token_logprob(logits, token, options.top_logprobs, vocabulary)
            )
        if vocabulary.ends_generation(token) and not options.special:
            self._texts.append("")
            return "eos"
        if options.special:
            piece = vocabulary.piece(token, special=True)
        else:
            piece = self._output_vocabulary.piece(token)
        text = self._detokenizer.push(piece)
        cut = self._indent.cut(text) if self._indent else None
        self._texts.append(text[:cut])
        self._hit_indent_limit = cut is not None
        if self._hit_indent_limit:
            return "limit"
        if self.stopping_word:
            return "word"
        if options.special and vocabulary.ends_generation(token):
            return "eos"
        if options.t_max_predict_ms > 0 and self._is_past_time_limit(text):
            return "time"
        return None

    def _is_past_time_limit(self, text: str) -> bool:
        """Whether `t_max_predict_ms` has passed. As in llama-server, it applies at a line's end."""
        now = time.perf_counter()
        self._first_token_at = self._first_token_at or now
        return "\n" in text and 1000 * (now - self._first_token_at) > self._options.t_max_predict_ms

    def record_drafters(self, drafters: Sequence[tuple[str, ...]]) -> None:
        """Record which drafters proposed each accepted token of a step. Other tokens get none."""
        self._drafters += drafters
        self._drafters += [()] * (len(self.token_ids) - len(self._drafters))

    def finish(self) -> str:
        """Flush the text that the detokenizer held back, and return the reply's whole text."""
        self._texts.append("" if self._hit_indent_limit else self._detokenizer.finish())
        return "".join(self._texts)

    def next_chunks(self, timing: Timing, reply: Reply | None = None) -> Iterator[Chunk]:
        """Yield chunks with the tokens that have not been sent yet. The last carries `reply`."""
        while self._chunk_per_token and self._num_sent_tokens < len(self.token_ids):
            yield self._build_chunk(self._num_sent_tokens + 1, timing, None)
        if reply or not self._chunk_per_token:
            yield self._build_chunk(None, timing, reply)

    def _build_chunk(self, end: int | None, timing: Timing, reply: Reply | None) -> Chunk:
        new, is_first = slice(self._num_sent_tokens, end), self._num_sent_tokens == 0
        self._num_sent_tokens = end or len(self.token_ids)
        return Chunk(
            text="".join(self._texts[new]),
            token_ids=self.token_ids[new],
            logprobs=None if self.logprobs is None else self.logprobs[new],
            drafters=self._drafters[new],
            prompt_logprobs=self.prompt_logprobs if is_first else None,
            timing=timing,
            reply=reply,
        )
