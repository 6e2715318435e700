"""The input processor: checks a prompt and its options, and builds the engine's request.

Everything that can be wrong with a request is found here, on the caller's thread. The engine
trusts the result.
"""

import contextlib
import math
import secrets
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from paceline.chat import ChatRenderer, ChatTemplate, RenderedChat
from paceline.chat.boundaries import turn_ends
from paceline.chat.template import own_template
from paceline.engine.chat_output import ChatOutputParser
from paceline.engine.output import OutputBuilder
from paceline.engine.request import ContextShift, Listener, Request, TokenizedPrompt
from paceline.errors import OptionError, PromptError, PromptTooLongError
from paceline.inputs.prompts import AnyPrompt, ChatPrompt, Messages, PromptEncoder, ScoredPrompt
from paceline.kv_cache.conversation import CacheQuery, cache_scope
from paceline.loader.load import LoadedModel
from paceline.native.adapters import AdapterScales
from paceline.native.arrays import Tokens
from paceline.native.model import Model
from paceline.native.token_ids import last_text_boundary, without_media
from paceline.options import LoadOptions, RequestOptions
from paceline.options.speculation import drafters_named
from paceline.sampling.grammar.constraint import Constraint
from paceline.sampling.grammar.sources import Grammar, requested_grammar
from paceline.sampling.sampler import Sampler
from paceline.sampling.thinking_budget import ThinkingBudget
from paceline.sampling.vocabulary import OutputVocabulary, OutputVocabularyCache
from paceline.speculative.chain import DraftLimits
from paceline.speculative.drafters.grammar import GrammarDrafter

# The request option that each `general.sampling.` key of a GGUF file gives a default for.
_GGUF_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "sequence": "samplers",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}
_RESERVED_TEMPLATE_VARIABLES = {"self", "messages"}
_CONSTRAINT_OPTIONS = ("json_schema", "response_format", "grammar", "regex")
_MIN_SHIFTABLE_TOKENS = 4  # `n_keep` leaves a context shift this many to drop, as in llama-server
_MAX_LOGPROBS = 2**22  # in one reply, with the alternatives; that many take about 600 MB


class InputProcessor:
    """Turns a prompt and its options into a `Request`, or raises the error that says why not.

    Any thread may use it. `template` replaces the model's own chat template.
    """

    sampler_class: type[Sampler] = Sampler

    def __init__(
        self,
        loaded: LoadedModel,
        options: LoadOptions,
        defaults: RequestOptions,
        template: str | None,
    ) -> None:
        self._loaded = loaded
        self._model = model = loaded.context.model
        self._vocabulary = vocabulary = model.vocabulary
        self._load_options = options
        self._defaults = _read_gguf_defaults(model) | defaults.given()
        self._output_vocabularies = OutputVocabularyCache(vocabulary)
        self.prompts = PromptEncoder(loaded)
        self.chat = ChatRenderer(
            ChatTemplate(
                template or own_template(model.chat_template(), model.chat_template("tool_use")),
                bos_token=vocabulary.spelling(vocabulary.bos),
                eos_token=vocabulary.spelling(vocabulary.eos),
                jinja=options.jinja,
            ),
            vocabulary,
            options if loaded.projector else None,
        )

    def close(self) -> None:
        self._output_vocabularies.close()

    def options(self, keywords: Mapping[str, Any]) -> RequestOptions:
        """Parse a request's options, fill in the defaults, and check them against the model.

        An option's value comes from the request, or else from the defaults given at load, the GGUF
        file, or llama-server's default, in that order.
        """
        own = RequestOptions.parse(keywords)
        defaults = self._defaults
        if own.constraint_name:  # It replaces a default constraint of any kind.
            defaults = {k: v for k, v in defaults.items() if k not in _CONSTRAINT_OPTIONS}
        variables = {**defaults.get("chat_template_kwargs", {}), **own.chat_template_kwargs}
        values = defaults | own.given() | {"chat_template_kwargs": variables}
        options = own.model_copy(update=values)

        known = ["auto", "none", *(drafter.name for drafter in self._loaded.drafters)]
        unknown = [name for name in options.spec_type if drafters_named(name).isdisjoint(known)]
        if unknown:
            raise OptionError(
                f"Invalid spec_type {min(unknown)!r}: this model has {', '.join(known)}."
            )
        if reserved := _RESERVED_TEMPLATE_VARIABLES & variables.keys():
            raise OptionError(f"chat_template_kwargs cannot set {min(reserved)!r}.")
        if options.id_slot >= (slots := self._loaded.context.sequences):
            raise OptionError(f"Invalid id_slot {options.id_slot}: there are {slots} slots.")
        if options.ignore_eos and options.constraint_name:
            raise OptionError(f"ignore_eos cannot be combined with {options.constraint_name}.")
        # These two raise for a token or an adapter that the model does not have.
        self._logit_bias(options)
        self._adapter_scales(options)
        return options

    def check_defaults(self) -> None:
        """Check the default options, so that a mistake shows at load and not in every request."""
        options = self.options({})
        vocabulary = self._output_vocabularies(frozenset())
        _build_constraint(vocabulary, 0, options, requested_grammar(options), None)

    def render(self, messages: Messages, options: RequestOptions, scope: str) -> RenderedChat:
        """Apply the chat template to `messages`. Their media are cached in the cache `scope`."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if media := self.prompts.media:
            return self.chat.turn(messages, options, check_medium=partial(media.check, scope=scope))
        return self.chat.turn(messages, options)

    def request(
        self,
        prompt: AnyPrompt,
        options: RequestOptions,
        listener: Listener,
        *,
        streams: bool,
        tenant: str,
    ) -> Request:
        """Build the engine's request for `prompt`. `options` comes from the `options` method."""
        chat, scope = None, cache_scope(tenant, options.cache_salt)
        if isinstance(prompt, ChatPrompt):
            chat = self.render(prompt.conversation, options, scope)
            self.prompts.check_length(chat.text)
            tokenized = self.prompts.encode_chat(chat, scope, self._loaded.ctx_size)
        elif isinstance(prompt, ScoredPrompt):
            tokenized = self.prompts.encode_scored(prompt)
        else:
            tokenized = self.prompts.encode(prompt, options, scope)
        tokenized, encoder_input = self._check_prompt(tokenized, options)
        if chat and chat.parser:
            # The parser always gets a stream: parsing a whole reply at once would stall the engine.
            listener = ChatOutputParser(chat.parser, listener, streams=streams)
            streams = True

        vocabulary = self._output_vocabulary(options, chat)
        text_length = len(without_media(tokenized.ids))
        if chat:
            grammar, budget, unenforced = chat.grammar, chat.budget, chat.unenforced
        else:
            grammar, budget = requested_grammar(options), None
            unenforced = grammar.unenforced if grammar else ()
        constraint = _build_constraint(vocabulary, text_length, options, grammar, budget)
        sampler = self.sampler_class(
            options,
            options.seed if options.seed >= 0 else secrets.randbits(32),
            text_length,
            self._logit_bias(options),
            piece=vocabulary.piece,
            constraint=constraint,
            call_gate=chat.call_gate(vocabulary) if chat else None,
            shares_noise=self._load_options.spec_draft_sampling == "probabilistic",
        )
        adapter_scales = self._adapter_scales(options)
        return Request(
            tokenized,
            max_tokens=_max_tokens(options, len(tokenized.ids)),
            ctx_size=self._loaded.ctx_size,
            sampler=sampler,
            output=OutputBuilder(vocabulary, options, streams=streams),
            draft_limits=self._draft_limits(options, is_constrained=constraint is not None),
            cache_query=self._cache_query(tokenized, options, chat, adapter_scales, scope),
            adapter_scales=adapter_scales,
            shift=self._context_shift(tokenized, options) if options.context_shift else None,
            encoder_input=encoder_input,
            listener=listener,
            streams=streams,
            reports_progress=options.return_progress,
            unenforced=unenforced,
            tenant=tenant,
        )

    def _check_prompt(
        self, prompt: TokenizedPrompt, options: RequestOptions
    ) -> tuple[TokenizedPrompt, Tokens | None]:
        """Check a prompt's length, and return the decoder's prompt and the encoder's, if any."""
        if not len(prompt.ids):
            raise PromptError("The prompt is empty.")
        encoder_input = None
        if self._model.has_encoder:
            if len(prompt.ids) > (limit := self._loaded.context.max_batch_tokens):
                raise PromptError(
                    f"The prompt has {len(prompt.ids)} tokens, but an encoder takes only "
                    f"ubatch_size ({limit})."
                )
            encoder_input = prompt.ids
            prompt = TokenizedPrompt(np.array([self._model.decoder_start], np.int32))
        if len(prompt.ids) >= self._loaded.ctx_size:
            raise PromptTooLongError(len(prompt.ids), self._loaded.ctx_size)
        if options.prompt_logprobs and (prompt.media or encoder_input is not None):
            raise OptionError(
                "prompt_logprobs needs a decoder-only model, and a prompt without images or audio."
            )
        return prompt, encoder_input

    def _output_vocabulary(
        self, options: RequestOptions, chat: RenderedChat | None
    ) -> OutputVocabulary:
        """The vocabulary for the reply, with the special tokens that are to appear in its text."""
        preserved = {text for text in options.preserved_tokens if text in self._vocabulary.controls}
        return self._output_vocabularies(frozenset(preserved).union(chat.shown if chat else ()))

    def _adapter_scales(self, options: RequestOptions) -> AdapterScales:
        return self._model.adapters.scales(options.lora, options.control_vectors)

    def _cache_query(
        self,
        prompt: TokenizedPrompt,
        options: RequestOptions,
        chat: RenderedChat | None,
        adapter_scales: AdapterScales,
        scope: str,
    ) -> CacheQuery:
        """Say what the request may reuse from the prefix cache, and where to take checkpoints."""
        tokens, media, logprobs_start = prompt
        boundaries: list[int] = []
        if self._loaded.rollback.needs_checkpoints and self._load_options.ctx_checkpoints:
            boundaries = chat.boundaries(tokens) if chat and not media else []
            boundaries = boundaries or turn_ends(tokens, self._vocabulary)
            # The other continuations of a scored prompt resume where its logits begin.
            boundaries.append(logprobs_start - 1)
        checkpoints = {last_text_boundary(tokens, min(end, len(tokens) - 1)) for end in boundaries}
        # A decoder's state depends on the encoder's input, and cached tokens have no logits.
        needs_all_logits = options.prompt_logprobs and logprobs_start == 1
        can_reuse = not self._model.has_encoder and not needs_all_logits
        return CacheQuery(
            reuses=options.cache_prompt and can_reuse,
            scope=scope,
            key=options.cache_key,
            slot=options.id_slot if options.id_slot >= 0 else None,
            min_shift_tokens=options.n_cache_reuse,
            boundaries=sorted(checkpoints - {0}),
            is_chat=chat is not None,
            adapters=adapter_scales.labels,
        )

    def _context_shift(
        self, prompt: TokenizedPrompt, options: RequestOptions
    ) -> ContextShift | None:
        """Return how many tokens a context shift keeps and drops, or None if media prevent it."""
        size = self._loaded.ctx_size
        max_kept = size - _MIN_SHIFTABLE_TOKENS
        if options.n_keep < 0:
            kept = len(prompt.ids)
        else:
            kept = options.n_keep + int(self._vocabulary.adds_bos)
        kept = max(0, min(kept, max_kept))
        if prompt.media:  # Media are never dropped.
            kept = max(kept, prompt.media[-1].end + 1)
            if kept > max_kept:
                return None
        dropped = options.n_discard or (size - kept) // 2
        return ContextShift(kept, min(dropped, size - kept - 1))

    def _logit_bias(self, options: RequestOptions) -> dict[int, float]:
        """Resolve `logit_bias` to token ids, and ban the tokens that must never be sampled."""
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
        banned = list(vocabulary.suppressed_tokens)
        if options.ignore_eos:
            banned += vocabulary.end_tokens
        return bias | dict.fromkeys(banned, -math.inf)

    def _draft_limits(self, options: RequestOptions, *, is_constrained: bool) -> DraftLimits:
        load = self._load_options
        drafters = {drafter.name for drafter in self._loaded.drafters}
        if "auto" not in options.spec_type:
            drafters &= {name for each in options.spec_type for name in drafters_named(each)}
        if not is_constrained:
            drafters.discard(GrammarDrafter.name)
        n_max = load.draft_tokens if options.spec_n_max is None else options.spec_n_max
        n_max = min(n_max, self._loaded.max_draft_tokens) if drafters else 0
        n_min = load.spec_draft_n_min if options.spec_n_min is None else options.spec_n_min
        p_min = load.spec_draft_p_min if options.spec_p_min is None else options.spec_p_min
        return DraftLimits(drafters if n_max else set(), n_max, min(n_min, n_max), p_min)


def _max_tokens(options: RequestOptions, prompt_length: int) -> int:
    """Return the request's `max_tokens`, lowered if its logprobs would take too much memory."""
    room = _MAX_LOGPROBS // (1 + options.top_logprobs)
    if options.prompt_logprobs:
        room -= prompt_length
        if room < 0:
            raise OptionError(
                f"A prompt of {prompt_length:,} tokens with top_logprobs {options.top_logprobs} "
                f"has more than {_MAX_LOGPROBS:,} logprobs; lower top_logprobs."
            )
    has_logprobs = options.logprobs or options.top_logprobs
    if has_logprobs and not 0 <= options.max_tokens <= room:
        return room
    return options.max_tokens


def _build_constraint(
    vocabulary: OutputVocabulary,
    prompt_length: int,
    options: RequestOptions,
    grammar: Grammar | None,
    budget: ThinkingBudget | None,
) -> Constraint | None:
    if not grammar and not budget:
        return None
    matcher = vocabulary.matcher(grammar) if grammar else None
    is_lazy = options.grammar_lazy and options.constraint_name
    triggers = options.grammar_triggers if is_lazy else ()
    return Constraint(vocabulary, prompt_length, matcher, triggers, budget)


def _read_gguf_defaults(model: Model) -> dict[str, Any]:
    """Read the sampling settings that the model's file recommends, as request options."""
    defaults: dict[str, Any] = {}
    for key, name in _GGUF_SAMPLING_KEYS.items():
        value = model.metadata(f"general.sampling.{key}")
        with contextlib.suppress(OptionError):  # A bad default should not make a file unusable.
            defaults |= RequestOptions.parse({name: value}).given()
    return defaults
