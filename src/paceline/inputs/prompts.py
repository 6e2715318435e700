"""Tokenizing a prompt in any of its forms: text, token ids, a chat, infill, or parts with media."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from paceline.chat import Message, RenderedChat
from paceline.engine.request import TokenizedPrompt
from paceline.errors import PromptError, PromptTooLongError
from paceline.inputs.infill import Infill, infill_tokens
from paceline.inputs.media import MediaProcessor
from paceline.loader.load import LoadedModel
from paceline.media.items import MediaItem
from paceline.native.arrays import Tokens
from paceline.native.token_ids import shared_length
from paceline.options import RequestOptions

TextOrTokens: TypeAlias = str | Sequence[int] | Tokens
Prompt: TypeAlias = TextOrTokens | Sequence[str | int | Tokens | MediaItem] | Infill
Messages: TypeAlias = str | Sequence[Message]
"""A conversation. A string stands for one message of the user."""

_QUICK_TOKENIZE_CHARACTERS = 100_000  # Tokenizing this much takes too little time to be avoided.


class ChatPrompt(NamedTuple):
    """A prompt that is a list of messages, to which the chat template has yet to be applied."""

    conversation: Messages


class ScoredPrompt(NamedTuple):
    """A prompt followed by a continuation, of which only the continuation gets prompt logprobs."""

    prompt: TextOrTokens
    continuation: TextOrTokens


AnyPrompt: TypeAlias = Prompt | ChatPrompt | ScoredPrompt


def has_media(parts: Any) -> bool:
    return isinstance(parts, list | tuple) and any(isinstance(part, MediaItem) for part in parts)


class PromptEncoder:
    """Turns prompts into token ids for one model, and refuses those that it cannot take."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._vocabulary = loaded.context.model.vocabulary
        self._ctx_size = loaded.ctx_size
        self.media = MediaProcessor(loaded.projector, loaded.context) if loaded.projector else None

    def encode(self, prompt: Prompt, options: RequestOptions, scope: str) -> TokenizedPrompt:
        """Tokenize a prompt that is not a chat. Its media are cached in the cache `scope`."""
        if isinstance(prompt, Infill):
            return TokenizedPrompt(infill_tokens(prompt, self._vocabulary, self._ctx_size, options))
        parts = prompt if isinstance(prompt, list | tuple) else [prompt]
        if has_media(parts):
            return self.encode_parts(parts, scope)
        return TokenizedPrompt(self.encode_text(prompt))

    def encode_chat(
        self, chat: RenderedChat, scope: str, max_tokens: int | None = None
    ) -> TokenizedPrompt:
        """Tokenize a rendered chat. One with media is refused once it reaches `max_tokens`."""
        if chat.media:
            return self._encode_media(chat.parts(), max_tokens, scope)
        return TokenizedPrompt(chat.tokenize())

    def encode_scored(self, scored: ScoredPrompt) -> TokenizedPrompt:
        """Tokenize a prompt and its continuation as one text, as in training.

        A token that spans the join belongs to the continuation, and so do the prompt's last spaces,
        which most tokenizers attach to the next word.
        """
        prompt, continuation = scored
        if isinstance(prompt, str) and isinstance(continuation, str):
            head = self.encode_text(prompt.rstrip(" "))
            tokens = self.encode_text(prompt + continuation)
        elif isinstance(prompt, str) or isinstance(continuation, str):
            raise PromptError("Give a prompt and its continuations all as text or all as ids.")
        else:
            head = self.encode_text(prompt)
            tokens = np.concatenate([head, self._vocabulary.check(continuation)])
        if not (start := shared_length(head, tokens)):
            raise PromptError("The prompt needs a token that is not part of the continuation.")
        return TokenizedPrompt(tokens, logprobs_start=start)

    def encode_text(self, prompt: Any) -> Tokens:
        """Tokenize a string, or check a list of token ids."""
        if isinstance(prompt, str):
            self.check_length(prompt)
            tokens = self._vocabulary.tokenize(prompt, add_special=True)
        elif isinstance(prompt, bytes | bytearray | Mapping | Set):
            raise PromptError(f"A prompt is a string or token ids, not {type(prompt).__name__}.")
        else:
            tokens = self._vocabulary.check(prompt)
        if not len(tokens):
            raise PromptError("The prompt is empty.")
        return tokens

    def encode_parts(self, parts: Sequence[Any], scope: str) -> TokenizedPrompt:
        """Tokenize a list of media items, strings and token ids.

        BOS is added if the model wants it, unless all the text was given as token ids.
        """
        segments = [
            part if isinstance(part, MediaItem) else self._encode_part(part) for part in parts
        ]
        texts = [part for part in parts if not isinstance(part, MediaItem)]
        has_only_ids = bool(texts) and not any(type(text) is str for text in texts)
        first, bos = segments[0], self._vocabulary.bos
        has_bos = not isinstance(first, MediaItem) and first[:1].tolist() == [bos]
        if self._vocabulary.adds_bos and not has_only_ids and not has_bos:
            segments.insert(0, np.array([bos], np.int32))
        return self._encode_media(segments, self._ctx_size, scope)

    def check_length(self, text: str) -> None:
        """Refuse a text that is far too long for the context, without tokenizing all of it."""
        ctx_size, vocabulary = self._ctx_size, self._vocabulary
        length = max(8 * ctx_size, _QUICK_TOKENIZE_CHARACTERS)
        while vocabulary.has_text and length < len(text):
            count = len(vocabulary.tokenize(text[:length], add_special=False))
            lower_bound = count - vocabulary.longest_piece  # The cut may have split a token.
            if lower_bound >= ctx_size:
                raise PromptTooLongError(lower_bound, ctx_size, is_lower_bound=True)
            length *= 4

    def _encode_part(self, part: Any) -> Tokens:
        if isinstance(part, str):
            self.check_length(part)
            return self._vocabulary.tokenize(part, add_special=False)
        return self._vocabulary.check(part if isinstance(part, list | np.ndarray) else [part])

    def _encode_media(
        self, parts: Iterable[Tokens | MediaItem], max_tokens: int | None, scope: str
    ) -> TokenizedPrompt:
        if not self.media:
            raise PromptError("This model takes only text; mmproj gives it a projector for media.")
        return self.media.layout_prompt(parts, max_tokens, scope)
