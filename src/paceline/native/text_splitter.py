"""Finding the places where libllama's tokenizer splits a text, whatever surrounds them.

libllama takes quadratic time over the special tokens of a text, and over the characters that a
SentencePiece vocabulary spells as bytes. No token spans either of those, so a long text can be
tokenized in chunks that meet at them, with the same result.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

CHUNK_CHARACTERS = 4096

# Valid text has no surrogates. These mask a token's first character, its others, and the
# whitespace that it strips.
_FIRST, _OTHER, _STRIPPED = "\ud800", "\ud801", "\ud802"
_MASKED_TOKEN = f"{_FIRST}{_OTHER}*"
_BETWEEN_TOKENS = re.compile(f"[^{_FIRST}{_OTHER}]+")
_WHITESPACE = " \t\n\v\f\r"
# A vocabulary may have thousands of tokens like <unused12>, which one search for "<unu" rules out.
_PREFIX_CHARACTERS = 4
# Python sorts combining marks in quadratic time, so absurdly many are normalized in groups.
_MANY_MARKS = r"(\p{M}{256})"


class SpecialToken(NamedTuple):
    text: str
    strips_left: bool
    """Whether it swallows the whitespace before it."""
    strips_right: bool

    def mask(self, text: str) -> str:
        """Overwrite each occurrence, so that no shorter token is found within it."""
        gaps = text.split(self.text)
        if self.strips_left:
            gaps[:-1] = [gap.rstrip(_WHITESPACE).ljust(len(gap), _STRIPPED) for gap in gaps[:-1]]
        if self.strips_right:
            gaps[1:] = [gap.lstrip(_WHITESPACE).rjust(len(gap), _STRIPPED) for gap in gaps[1:]]
        return _FIRST.ljust(len(self.text), _OTHER).join(gaps)


class TextChunk(NamedTuple):
    text: str
    overlap: str
    """The start of `text`, which also ended the previous chunk. The rest is thus tokenized as the
    middle of a text, and the overlap's own tokens have to be dropped."""


class TextSplitter:
    def __init__(self, tokens: Iterable[SpecialToken], alphabet: Iterable[str] = ()) -> None:
        """For SentencePiece, `alphabet` is every character that is part of some token."""
        # libllama matches the longest token everywhere in the text before it tries the next.
        self._tokens = sorted(tokens, key=lambda token: -len(token.text.encode()))
        known = re.escape("".join(alphabet))
        unknown = f"|[^{known}{_OTHER}{_STRIPPED}]" if known else ""
        self._boundary = re.compile(_MASKED_TOKEN + unknown)

    def chunks(self, text: str) -> Iterator[TextChunk]:
        masked, start, overlap = self._masked(text), 0, ""
        while found := self._boundary.search(masked, start + CHUNK_CHARACTERS):
            yield TextChunk(text[start : found.end()], overlap)
            start, overlap = found.start(), text[found.start() : found.end()]
        yield TextChunk(text[start:], overlap)

    def normalize(self, text: str) -> str:
        """Apply NFC between the special tokens, as transformers does."""
        import regex

        masked, parts, end = self._masked(text), [], 0
        many_marks = regex.compile(_MANY_MARKS)
        for gap in _BETWEEN_TOKENS.finditer(masked):
            groups = many_marks.split(text[gap.start() : gap.end()])
            parts.append(text[end : gap.start()])
            parts += (unicodedata.normalize("NFC", group) for group in groups)
            end = gap.end()
        normalized = "".join([*parts, text[end:]])
        # NFC turns the Kelvin sign into K, for one, which must not complete a special token.
        is_forged = self._masked(normalized).count(_FIRST) != masked.count(_FIRST)
        return text if is_forged else normalized

    def _masked(self, text: str) -> str:
        masked, occurs = text, cache(text.__contains__)
        for token in self._tokens:
            if occurs(token.text[:_PREFIX_CHARACTERS]):
                masked = token.mask(masked)
        return masked
