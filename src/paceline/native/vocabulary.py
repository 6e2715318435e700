"""A model's tokenizer."""

import ctypes
import operator
import unicodedata
from collections.abc import Iterable
from ctypes import c_bool, c_char, c_int32, c_void_p
from functools import cached_property
from typing import Any

import numpy as np

from paceline.errors import PromptError
from paceline.native.arrays import Tokens
from paceline.native.kernels import kernel_library
from paceline.native.library import address_of, bind_brief, llama
from paceline.native.long_words import SAFE_WORD, call_with_stack, stack_needed
from paceline.native.text_splitter import SpecialToken, TextSplitter

_is_end = bind_brief("llama_vocab_is_eog", c_bool, c_void_p, c_int32)
_to_piece = bind_brief(
    "llama_token_to_piece", c_int32, c_void_p, c_int32, c_void_p, c_int32, c_int32, c_bool
)
_ShortPiece = c_char * 64
_TOKENIZE = address_of("llama_tokenize")
_TOKENIZE_FAILED = -(2**31)
_HIDDEN = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
# The tokenizers of these families apply NFC in transformers. Most of their files do not say so.
_NFC_PRE_TOKENIZERS = {"qwen2", "qwen35", "deepseek-r1-qwen", "command-r", "olmo", "mpt"}


class Vocabulary:
    def __init__(self, handle: Any, *, applies_nfc: bool = False) -> None:
        self._handle = handle
        self._applies_nfc = applies_nfc
        self._splitters: dict[bool, TextSplitter] = {}
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self.kind: int = llama.llama_vocab_type(handle)
        self.has_text = self.kind != llama.LLAMA_VOCAB_TYPE_NONE
        self.bos = self.defined(llama.llama_vocab_bos(handle))
        self.eos = self.defined(llama.llama_vocab_eos(handle))
        self.adds_bos = self.bos is not None and llama.llama_vocab_get_add_bos(handle)
        self.adds_eos = self.eos is not None and llama.llama_vocab_get_add_eos(handle)

    @classmethod
    def of(cls, model: Any) -> "Vocabulary":
        """The vocabulary of a `llama_model`."""

        def setting(key: str) -> str:
            buffer = _ShortPiece()
            llama.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
            return buffer.value.decode(errors="replace")

        is_usual = setting("tokenizer.ggml.pre") in _NFC_PRE_TOKENIZERS
        stated = setting("tokenizer.ggml.normalizer.nfc")
        applies_nfc = stated == "true" if stated else is_usual
        return cls(llama.llama_model_get_vocab(model), applies_nfc=applies_nfc)

    def defined(self, token: int) -> int | None:
        """None for the id that libllama gives a special token that the file lacks."""
        return token if 0 <= token < self.size else None

    def check(self, token_ids: Iterable[Any]) -> Tokens:
        """Token ids from outside. libllama aborts on one that it does not have."""
        try:
            tokens = [operator.index(token) for token in token_ids]
        except TypeError:
            raise PromptError("A prompt is a string or a sequence of integer token ids.") from None
        for token in tokens:
            if not 0 <= token < self.size:
                raise PromptError(
                    f"Token id {token} is not in the vocabulary (0 to {self.size - 1})."
                )
        return np.array(tokens, np.int32)

    def tokenize(self, text: str, *, add_special: bool, parse_special: bool = True) -> Tokens:
        """With `parse_special`, a control token's text counts as that token."""
        if not isinstance(text, str):
            raise PromptError(f"Only a string can be tokenized, not {type(text).__name__}.")
        if not self.has_text:
            raise PromptError("This model has no tokenizer, so it takes only token ids.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"The text is not valid Unicode at character {error.start}."
            ) from None
        if self._applies_nfc and not unicodedata.is_normalized("NFC", text):
            text = self._splitter(parse_special).normalize(text)
        if len(text) <= SAFE_WORD:
            tokens = self._tokenize(text, parse_special)
        else:
            tokens = self._tokenize_in_chunks(text, parse_special)
        return self.with_special(tokens) if add_special else tokens

    def _tokenize_in_chunks(self, text: str, parse_special: bool) -> Tokens:
        chunks = list(self._splitter(parse_special).chunks(text))
        stack = max(stack_needed(chunk.text) for chunk in chunks)

        def tokenize_all() -> Tokens:
            runs = []
            for chunk in chunks:
                repeated = len(self._tokenize(chunk.overlap, parse_special))
                runs.append(self._tokenize(chunk.text, parse_special)[repeated:])
            return np.concatenate(runs)

        return call_with_stack(stack, tokenize_all) if stack else tokenize_all()

    def _tokenize(self, text: str, parse_special: bool) -> Tokens:
        data = text.encode()
        count = -(len(data) + 2)
        while count < 0:
            buffer = np.empty(-count, np.int32)
            count = kernel_library().c.paceline_tokenize(
                _TOKENIZE, self._handle, data, len(data), buffer.ctypes.data, -count, parse_special
            )
            if count == _TOKENIZE_FAILED:
                raise PromptError("The text has a character that this vocabulary cannot spell.")
        return buffer[:count].copy()

    def _splitter(self, parse_special: bool) -> TextSplitter:
        if parse_special not in self._splitters:
            special = self.added | self.controls
            if not parse_special:
                special = {text: special[text] for text in special if text not in self.controls}
            alphabet: set[str] = set()
            if self.kind == llama.LLAMA_VOCAB_TYPE_SPM:  # which spells a space as U+2581
                alphabet = {" "}.union(*map(self.spelling, range(self.size)))
            tokens = map(self._special_token, special.values())
            self._splitters[parse_special] = TextSplitter(tokens, alphabet)
        return self._splitters[parse_special]

    def _special_token(self, token: int) -> SpecialToken:
        attributes = llama.llama_vocab_get_attr(self._handle, token)
        return SpecialToken(
            self.spelling(token),
            strips_left=bool(attributes & llama.LLAMA_TOKEN_ATTR_LSTRIP),
            strips_right=bool(attributes & llama.LLAMA_TOKEN_ATTR_RSTRIP),
        )

    def with_special(self, tokens: Tokens) -> Tokens:
        """With the BOS and EOS that the model asks for, unless they are there already."""
        before = [self.bos] if self.adds_bos and tokens[:1].tolist() != [self.bos] else []
        after = [self.eos] if self.adds_eos and tokens[-1:].tolist() != [self.eos] else []
        return np.concatenate([np.array(before, np.int32), tokens, np.array(after, np.int32)])

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """A token's bytes. A control token has none, unless `special`."""
        if not self.has_text:
            return b""
        buffer = _ShortPiece()
        while (length := _to_piece(self._handle, token, buffer, len(buffer), 0, special)) < 0:
            buffer = ctypes.create_string_buffer(-length)
        return buffer.raw[:length]

    def spelling(self, token: int | None) -> str:
        """A token as the file spells it."""
        if token is None or not self.has_text:
            return ""
        text: bytes = llama.llama_vocab_get_text(self._handle, token)
        return text.decode(errors="replace")

    def ends_generation(self, token: int) -> bool:
        return bool(_is_end(self._handle, token))

    @cached_property
    def end_tokens(self) -> list[int]:
        return list(filter(self.ends_generation, range(self.size)))

    @cached_property
    def infill_marks(self) -> dict[str, int]:
        """Those that it has, by libllama's names for them."""
        names = ("pre", "suf", "mid", "rep", "sep")
        marks = {name: getattr(llama, f"llama_vocab_fim_{name}")(self._handle) for name in names}
        return {name: token for name, token in marks.items() if 0 <= token < self.size}

    @property
    def can_infill(self) -> bool:
        return {"pre", "suf", "mid"} <= self.infill_marks.keys()

    @cached_property
    def controls(self) -> dict[str, int]:
        """By their text, the tokens that only `parse_special` yields and only `special` shows."""
        return self._with_attribute(_HIDDEN)

    @cached_property
    def added(self) -> dict[str, int]:
        """By their text, the tokens that it always yields, with `parse_special` or without."""
        return self._with_attribute(llama.LLAMA_TOKEN_ATTR_USER_DEFINED)

    def _with_attribute(self, attribute: int) -> dict[str, int]:
        return {
            self.spelling(token): token
            for token in range(self.size if self.has_text else 0)
            if llama.llama_vocab_get_attr(self._handle, token) & attribute and self.spelling(token)
        }

    @cached_property
    def pieces(self) -> list[bytes]:
        """Every token's bytes, control tokens' too."""
        return [self.piece(token, special=True) for token in range(self.size)]

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces))

    @cached_property
    def suppressed_tokens(self) -> list[int]:
        """Tokens that the file says must never be generated."""
        count = c_int32()
        tokens = llama.llama_vocab_get_suppress_tokens(self._handle, ctypes.byref(count))
        return [tokens[i] for i in range(count.value) if 0 <= tokens[i] < self.size]
