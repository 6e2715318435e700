"""A reply as it grows: its tokens, their text, and how much of both has been sent."""

from paceline.engine.results import Chunk, Reply, StopReason
from paceline.native.arrays import Logits
from paceline.native.vocabulary import Vocabulary
from paceline.options import RequestOptions
from paceline.sampling import logprobs
from paceline.sampling.text import TextStream


class Output:
    def __init__(self, vocabulary: Vocabulary, options: RequestOptions) -> None:
        self._vocabulary = vocabulary
        self._alternatives = options.top_logprobs
        self._stream = TextStream(options.stop)
        self._texts: list[str] = []  # one for each token, and one more at the end
        self._sent = 0
        self.token_ids: list[int] = []
        self.logprobs: list[logprobs.TokenLogprob] | None = (
            [] if options.logprobs or options.top_logprobs else None
        )

    @property
    def stopping_word(self) -> str | None:
        return self._stream.stopped_by

    def add(self, token: int, logits: Logits) -> StopReason | None:
        """Keep a token, and say if it ends the reply."""
        vocabulary = self._vocabulary
        self.token_ids.append(token)
        if self.logprobs is not None:
            self.logprobs.append(logprobs.measure(logits, token, self._alternatives, vocabulary))
        if vocabulary.ends_generation(token):
            self._texts.append("")
            return "eos"
        self._texts.append(self._stream.push(vocabulary.piece(token)))
        return "word" if self.stopping_word else None

    def close(self) -> str:
        """Release the text that was held back, and return the whole."""
        self._texts.append(self._stream.finish())
        return "".join(self._texts)

    def next_chunk(self, reply: Reply | None = None) -> Chunk:
        new = slice(self._sent, None)
        self._sent = len(self.token_ids)
        return Chunk(
            text="".join(self._texts[new]),
            token_ids=self.token_ids[new],
            logprobs=None if self.logprobs is None else self.logprobs[new],
            reply=reply,
        )
