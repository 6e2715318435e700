"""A vocabulary as a reply shows it, and as a grammar sees it."""

import re
import weakref
from collections.abc import Iterable
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from paceline.errors import OptionError, PromptError
from paceline.native.vocabulary import Vocabulary
from paceline.sampling.grammars import Grammar, first_line

_NOT_TEXT = b"\xff"  # llguidance's mark for a token that no text can match
_LIMITS = LLParserLimits(verbose_errors=False, step_max_items=500_000)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest at each place. Its `split` keeps what it finds."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Lexicon:
    """Control tokens have no text, except the `shown` ones, which are text like any other."""

    def __init__(self, vocabulary: Vocabulary, shown: frozenset[str] = frozenset()) -> None:
        self.vocabulary = vocabulary
        self._shown = {text: vocabulary.controls[text] for text in shown}
        self._shown_ids = set(self._shown.values())
        self._shown_pattern = any_of(shown)

    def piece(self, token: int) -> bytes:
        return self.vocabulary.piece(token, special=token in self._shown_ids)

    def tokenize(self, text: str) -> list[int]:
        """Tokens that spell exactly this text in the middle of a reply."""
        tokens = []
        for part in filter(None, self._shown_pattern.split(text)):
            tokens += [self._shown[part]] if part in self._shown else self._spell(part)
        return tokens

    def _spell(self, text: str) -> list[int]:
        # A SentencePiece tokenizer begins a text with a space, which a first character absorbs.
        for lead in ("", "\x02"):
            try:
                skipped = len(self._plain(lead))
                tokens = self._plain(lead + text)[skipped:]
            except PromptError:
                continue
            if b"".join(map(self.piece, tokens)) == text.encode():
                return tokens
        return self.greedy(text)

    def _plain(self, text: str) -> list[int]:
        tokens = self.vocabulary.tokenize(text, add_special=False, parse_special=False)
        return list(map(int, tokens))

    def greedy(self, text: str) -> list[int]:
        """The longest piece at each place."""
        data, tokens = text.encode(), []
        while data:
            ends = range(min(len(data), self.vocabulary.longest_piece), 0, -1)
            end = next((end for end in ends if data[:end] in self._by_piece), 0)
            tokens += [self._by_piece[data[:end]]] if end else []
            data = data[end or 1 :]
        return tokens

    def matcher(self, grammar: Grammar) -> LLMatcher:
        if not self.vocabulary.has_text or not self.vocabulary.end_tokens:
            raise OptionError(f"{grammar.origin} needs a model with a tokenizer and an end token.")
        matcher = LLMatcher(self._tokenizer, grammar.serialized(), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise OptionError(f"Invalid {grammar.origin}: {first_line(matcher.get_error())}.")
        return matcher

    @cached_property
    def _pieces(self) -> list[bytes]:
        vocabulary = self.vocabulary
        hidden = {*vocabulary.controls.values()} - self._shown_ids | {*vocabulary.end_tokens}
        return [
            _NOT_TEXT + piece if token in hidden else piece
            for token, piece in enumerate(vocabulary.pieces)
        ]

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self._pieces)}

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        ends = self.vocabulary.end_tokens
        return LLTokenizer(TokenizerWrapper(_Adapter(self, self._pieces, ends[0])), eos_token=ends)


class _Adapter:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, lexicon: Lexicon, pieces: list[bytes], end: int) -> None:
        self._tokenize = weakref.WeakMethod(lexicon.tokenize)  # no collector sees a cycle in Rust
        self.tokens = pieces
        self.eos_token_id = end

    def __call__(self, text: bytes) -> list[int]:
        tokenize = self._tokenize()
        return tokenize(text.decode()) if tokenize else []
