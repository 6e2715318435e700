"""What `LLM` and `AsyncLLM` share: loading the model, and the methods that never wait for it."""

import os
import weakref
from collections.abc import Iterable
from typing import Any, Unpack

from paceline.engine.results import Metrics
from paceline.inputs.prompts import Messages
from paceline.kv_cache.conversation import cache_scope
from paceline.options import LoadOptions, RequestOptions
from paceline.options.base import document_options, unknown_option
from paceline.options.keywords import LLMKeywords, RequestKeywords
from paceline.runtime.factory import open_runtime
from paceline.runtime.info import ModelInfo
from paceline.speculative.protocol import Drafter


class BaseLLM:
    """Base class of `LLM` and `AsyncLLM`. Loads the model, and frees it on garbage collection."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        drafters: Iterable[Drafter] | None = None,
        **options: Unpack[LLMKeywords],
    ) -> None:
        """Load a GGUF file, a Hugging Face folder or `owner/repo[:QUANT]`.

        `options` are load options, such as `ctx_size`, and defaults for request options, such as
        `temperature`. `drafters` are used in addition to those that `spec_type` selects.
        """
        load: dict[str, Any] = {"model": model}
        defaults: dict[str, Any] = {}
        for keyword, value in options.items():
            if keyword in LoadOptions.keywords():
                load[keyword] = value
            elif keyword in RequestOptions.keywords():
                defaults[keyword] = value
            else:
                raise unknown_option(keyword, LoadOptions, RequestOptions)
        self._runtime = open_runtime(
            LoadOptions.parse(load), RequestOptions.parse(defaults), list(drafters or ())
        )
        weakref.finalize(self, self._runtime.abandon).atexit = False

    @property
    def info(self) -> ModelInfo:
        """Facts about the loaded model, such as its context size, device and drafters."""
        return self._runtime.info

    @property
    def metrics(self) -> Metrics:
        """The engine's totals over finished requests, and how many are running and waiting."""
        return self._runtime.metrics

    def tokenize(self, text: str, *, add_special: bool = True) -> list[int]:
        """Convert text to token ids. `add_special` adds a prompt's special tokens, such as BOS."""
        return self._runtime.tokenize(text, add_special)

    def detokenize(self, token_ids: Iterable[int], *, special: bool = False) -> str:
        """Convert token ids to text. Special tokens are left out unless `special` is true."""
        return self._runtime.detokenize(token_ids, special)

    @document_options(RequestOptions)
    def apply_template(self, messages: Messages, **options: Unpack[RequestKeywords]) -> str:
        """Render messages with the chat template, into the prompt that `chat` would use."""
        return self._runtime.render(messages, self._runtime.options(options))

    @document_options(RequestOptions)
    def count_tokens(self, messages: Messages, **options: Unpack[RequestKeywords]) -> int:
        """Count the tokens of the prompt that `chat` would use, including images and audio."""
        return self._runtime.count_tokens(messages, self._runtime.options(options))

    def cancel(self) -> None:
        """Cancel all running and waiting requests. Each returns the reply that it has so far.

        A batch such as `generate_many` that still has prompts to submit raises `BatchError`.
        """
        self._runtime.cancel_all()

    def _cache_scope(self, cache_salt: str | None) -> str:
        """The prefix cache scope of requests with `cache_salt`. None means the default salt."""
        return cache_scope("", self._runtime.options({"cache_salt": cache_salt}).cache_salt)
