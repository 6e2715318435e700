"""Checking a prompt and its options, and making a request of them. The engine trusts the result."""

import contextlib
import math
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from paceline.api.loading import Loaded
from paceline.chat import ChatTemplate, Message
from paceline.drafting.chain import Bounds
from paceline.engine.output import Output
from paceline.engine.request import Listener, Request
from paceline.errors import OptionError, PromptError, PromptTooLongError
from paceline.native.arrays import Tokens
from paceline.native.model import Model
from paceline.options import LoadOptions, RequestOptions
from paceline.sampling.sampler import Sampler

Prompt: TypeAlias = str | Sequence[int] | Tokens
Conversation: TypeAlias = Sequence[Message]

_FILE_DEFAULTS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_RENDER_ARGUMENTS = {"self", "messages"}


class Intake:
    def __init__(self, loaded: Loaded, options: LoadOptions, defaults: RequestOptions) -> None:
        self._loaded = loaded
        self._model = loaded.context.model
        self._vocabulary = self._model.vocabulary
        self._load_options = options
        self._defaults = _file_defaults(self._model) | defaults.given()
        self._template = ChatTemplate(
            options.chat_template or self._model.chat_template,
            bos_token=self._vocabulary.spelling(self._vocabulary.bos),
            eos_token=self._vocabulary.spelling(self._vocabulary.eos),
        )

    def options(self, keywords: Mapping[str, Any]) -> RequestOptions:
        """A request's own, then those given at load, then the file's, then llama-server's."""
        options = RequestOptions.parse(keywords)
        options = options.model_copy(update=self._defaults | options.given())
        loaded = ["auto", "none", *(drafter.name for drafter in self._loaded.drafters)]
        if unknown := set(options.spec_type).difference(loaded):
            raise OptionError(
                f"Invalid spec_type {min(unknown)!r}: this model has {', '.join(loaded)}."
            )
        if reserved := _RENDER_ARGUMENTS & options.chat_template_kwargs.keys():
            raise OptionError(f"chat_template_kwargs cannot set {min(reserved)!r}.")
        self._bias(options)
        return options

    def render(self, messages: Conversation, options: RequestOptions) -> str:
        return self._template.render(messages, **options.chat_template_kwargs)

    def request(
        self, prompt: Prompt, options: RequestOptions, listener: Listener, *, streams: bool
    ) -> Request:
        tokens = self._tokens(prompt)
        encoder_input = None
        if self._model.has_encoder:
            if len(tokens) > (most := self._loaded.context.pass_tokens):
                raise PromptError(
                    f"The prompt has {len(tokens)} tokens, but an encoder takes only "
                    f"ubatch_size ({most})."
                )
            encoder_input, tokens = tokens, np.array([self._model.decoder_start], np.int32)
        if len(tokens) >= self._loaded.ctx_size:
            raise PromptTooLongError(len(tokens), self._loaded.ctx_size)
        seed = options.seed if options.seed >= 0 else secrets.randbits(32)
        return Request(
            tokens,
            max_tokens=options.max_tokens,
            ctx_size=self._loaded.ctx_size,
            sampler=Sampler(options, seed, len(tokens), self._bias(options)),
            output=Output(self._vocabulary, options),
            bounds=self._bounds(options),
            reuses_cache=options.cache_prompt,
            listener=listener,
            streams=streams,
            encoder_input=encoder_input,
        )

    def _tokens(self, prompt: Prompt) -> Tokens:
        if isinstance(prompt, str):
            tokens = self._vocabulary.tokenize(prompt, add_special=True)
        elif isinstance(prompt, bytes | bytearray | Mapping | Set):
            raise PromptError(f"A prompt is a string or token ids, not {type(prompt).__name__}.")
        else:
            tokens = self._vocabulary.check(prompt)
        if not len(tokens):
            raise PromptError("The prompt is empty.")
        return tokens

    def _bias(self, options: RequestOptions) -> dict[int, float]:
        vocabulary = self._vocabulary
        bias: defaultdict[int, float] = defaultdict(float)
        for key, amount in options.logit_bias:
            if isinstance(key, int) and not 0 <= key < vocabulary.size:
                raise OptionError(
                    f"Invalid logit_bias: token id {key} is not in the vocabulary "
                    f"(0 to {vocabulary.size - 1})."
                )
            tokens = [key] if isinstance(key, int) else vocabulary.tokenize(key, add_special=False)
            for token in tokens:
                bias[int(token)] += amount
        banned = vocabulary.suppressed_tokens + (
            vocabulary.end_tokens if options.ignore_eos else []
        )
        return bias | dict.fromkeys(banned, -math.inf)

    def _bounds(self, options: RequestOptions) -> Bounds:
        load = self._load_options
        drafters = frozenset(drafter.name for drafter in self._loaded.drafters)
        if "auto" not in options.spec_type:
            drafters &= set(options.spec_type)
        n_max = load.draft_tokens if options.spec_n_max is None else options.spec_n_max
        n_max = min(n_max, self._loaded.draft_room) if drafters else 0
        n_min = load.spec_draft_n_min if options.spec_n_min is None else options.spec_n_min
        p_min = load.spec_draft_p_min if options.spec_p_min is None else options.spec_p_min
        return Bounds(drafters if n_max else frozenset(), n_max, min(n_min, n_max), p_min)


def _file_defaults(model: Model) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, name in _FILE_DEFAULTS.items():
        with contextlib.suppress(OptionError):  # a bad default should not make a file unusable
            defaults |= RequestOptions.parse(
                {name: model.metadata(f"general.sampling.{key}")}
            ).given()
    return defaults
