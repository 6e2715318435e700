"""llguidance's tokenizer and matcher. All of this runs in a worker, for `matcher.py`."""

import re
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from paceline.sampling.worker import GrammarError, ask

# The defaults end a reply midway at an object of 500 optional properties. These are so high that
# the worker's time and memory are the limit.
LIMITS = LLParserLimits(
    max_items_in_row=1 << 24,
    step_max_items=1 << 30,
    initial_lexer_fuel=1 << 24,
    step_lexer_fuel=1 << 30,
    max_lexer_states=1 << 22,
    max_grammar_size=1 << 22,
    verbose_errors=False,
)

_tokenizer: LLTokenizer
_reply: "_Reply"


def load_vocabulary(pieces: list[bytes], end_tokens: list[int]) -> None:
    global _tokenizer
    _tokenizer = LLTokenizer(
        TokenizerWrapper(_Adapter(pieces, end_tokens[0])), eos_token=end_tokens
    )


def next_mask(grammar: str | None, tokens: list[int]) -> bytes:
    """Consume more tokens, and return a bit for each that may follow. A grammar starts afresh."""
    global _reply
    if grammar is not None:
        _reply = _Reply(LLMatcher(_tokenizer, grammar, log_level=0, limits=LIMITS))
    _reply.consume(tokens)
    mask = _reply.matcher.compute_bitmask()
    if _reply.matcher.is_error():
        # Without the place in a grammar that the user may not have written.
        raise GrammarError(re.sub(r"^(at )?\d+\(\d+\): ", "", _reply.matcher.get_error()))
    return mask


def allows_after(draft: list[int], token: int) -> bool | None:
    """None, here and below, if the draft itself breaks the grammar."""
    if not (copy := _reply.after(draft)):
        return None
    return (
        copy.is_accepting()
        if token in _tokenizer.eos_tokens
        else bool(copy.validate_tokens([token]))
    )


def forced_after(draft: list[int]) -> int | None:
    copy = _reply.after(draft)
    return next(iter(copy.compute_ff_tokens()), None) if copy else None


def mask_after(draft: list[int]) -> bytes | None:
    copy = _reply.after(draft)
    return copy.compute_bitmask() if copy else None


class _Reply:
    """A matcher that follows the kept tokens, and a copy on which drafts are tried."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher
        self._copy: LLMatcher | None = None
        self._draft: list[int] = []  # what the copy has consumed beyond the kept tokens

    def consume(self, tokens: list[int]) -> None:
        if not tokens:
            return
        self.matcher.consume_tokens(tokens)
        if self._copy and self._draft[: len(tokens)] != tokens:
            self._move(self._copy, tokens)
        del self._draft[: len(tokens)]

    def after(self, draft: list[int]) -> LLMatcher | None:
        if not self._copy or self._copy.is_error():
            self._copy, self._draft = self.matcher.deep_copy(), []
        self._move(self._copy, draft)
        return None if self._copy.is_error() else self._copy

    def _move(self, copy: LLMatcher, draft: list[int]) -> None:
        shared = 0
        while self._draft[shared : shared + 1] == draft[shared : shared + 1] != []:
            shared += 1
        if len(self._draft) > shared:
            copy.rollback(len(self._draft) - shared)
        if len(draft) > shared:
            copy.consume_tokens(draft[shared:])
        self._draft = list(draft)


class _Adapter:
    """What llguidance asks of a tokenizer. The caller has the real one."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], end: int) -> None:
        self.tokens = pieces
        self.eos_token_id = end
        # Forced text is tokenized again for each of its tokens, and only the first is used. Up to
        # four tokens at the end are held back.
        self._longest_text = 8 * max(32, *map(len, pieces))

    def __call__(self, text: bytes) -> Sequence[int]:
        return ask(text.decode()[: self._longest_text]) or []
