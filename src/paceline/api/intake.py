"""Checking a prompt and its options, and making a request of them. The engine trusts the result."""

import contextlib
import math
import secrets
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from paceline.api.chat_reader import ChatReader
from paceline.api.loading import Loaded
from paceline.api.prompts import Messages, Prompt, Prompts
from paceline.caching.cache import Claim
from paceline.chat import Chat, ChatTemplate, Turn
from paceline.chat.boundaries import turn_ends
from paceline.drafting.chain import Bounds
from paceline.drafting.forced import Forced
from paceline.engine.output import Output
from paceline.engine.prompt import Cells
from paceline.engine.request import Listener, Request, Shift
from paceline.errors import OptionError, PromptError, PromptTooLongError
from paceline.native.adapters import Blend
from paceline.native.cells import text_end, text_of
from paceline.native.model import Model
from paceline.options import LoadOptions, RequestOptions
from paceline.options.speculation import meant_by
from paceline.sampling.constraint import Constraint
from paceline.sampling.grammars import requested_grammar
from paceline.sampling.lexicon import Lexicon
from paceline.sampling.sampler import Sampler

_FILE_DEFAULTS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "sequence": "samplers",
    **{name: name for name in ("xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
_RENDER_ARGUMENTS = {"self", "messages"}
_FORMS = ("json_schema", "response_format", "grammar", "regex")  # a request's own replaces any
_NEVER_KEPT = 4  # tokens at the end of a context, so that a shift has some to drop


class Intake:
    def __init__(
        self,
        loaded: Loaded,
        options: LoadOptions,
        defaults: RequestOptions,
        template: str | None,
        sampler: type[Sampler],
    ) -> None:
        self._sampler = sampler
        self._loaded = loaded
        self._model = loaded.context.model
        self._vocabulary = vocabulary = self._model.vocabulary
        self._load_options = options
        self._defaults = _file_defaults(self._model) | defaults.given()
        self._lexicon = lru_cache(maxsize=4)(partial(Lexicon, vocabulary))
        self.prompts = Prompts(loaded)
        self.chat = Chat(
            ChatTemplate(
                template or self._model.chat_template,
                bos_token=vocabulary.spelling(vocabulary.bos),
                eos_token=vocabulary.spelling(vocabulary.eos),
                jinja=options.jinja,
            ),
            vocabulary,
            options if loaded.media else None,
        )

    def options(self, keywords: Mapping[str, Any]) -> RequestOptions:
        """A request's own, then those given at load, then the file's, then llama-server's."""
        own = RequestOptions.parse(keywords)
        values = self._defaults | own.given()
        if own.constraint_name:
            values = {k: v for k, v in values.items() if k not in _FORMS or k in own.given()}
        variables = {**self._defaults.get("chat_template_kwargs", {}), **own.chat_template_kwargs}
        options = own.model_copy(update=values | {"chat_template_kwargs": variables})
        loaded = ["auto", "none", *(drafter.name for drafter in self._loaded.drafters)]
        if unknown := [name for name in options.spec_type if meant_by(name).isdisjoint(loaded)]:
            raise OptionError(
                f"Invalid spec_type {min(unknown)!r}: this model has {', '.join(loaded)}."
            )
        if reserved := _RENDER_ARGUMENTS & variables.keys():
            raise OptionError(f"chat_template_kwargs cannot set {min(reserved)!r}.")
        if options.id_slot >= (slots := self._loaded.context.sequences):
            raise OptionError(f"Invalid id_slot {options.id_slot}: there are {slots} slots.")
        if options.ignore_eos and options.constraint_name:
            raise OptionError(f"ignore_eos cannot be combined with {options.constraint_name}.")
        self._bias(options)
        self._blend(options)
        return options

    def check_defaults(self) -> None:
        """So that a fault in them shows at load, and not in every request."""
        options = self.options({})
        _constraint(self._lexicon(frozenset()), 0, options, None)

    def request(
        self,
        prompt: Prompt | Messages,
        options: RequestOptions,
        listener: Listener,
        *,
        streams: bool,
    ) -> Request:
        turn = None
        if isinstance(prompt, Messages):
            turn = self.chat.turn(prompt.conversation, options)
            self.prompts.check_length(turn.text)
            tokens, media = self.prompts.of_turn(turn, self._loaded.ctx_size)
            if turn.parser:
                # It reads step by step, since a whole reply at once would hold the others up.
                listener, streams = ChatReader(turn.parser, listener, streams=streams), True
        else:
            tokens, media = self.prompts.of_raw(prompt, options)
        if not len(tokens):
            raise PromptError("The prompt is empty.")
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

        preserved = {text for text in options.preserved_tokens if text in self._vocabulary.controls}
        lexicon = self._lexicon(frozenset(preserved).union(turn.shown if turn else ()))
        text_length = len(text_of(tokens))
        constraint = _constraint(lexicon, text_length, options, turn)
        seed = options.seed if options.seed >= 0 else secrets.randbits(32)
        bias, blend = self._bias(options), self._blend(options)
        return Request(
            tokens,
            max_tokens=options.max_tokens,
            ctx_size=self._loaded.ctx_size,
            sampler=self._sampler(
                options,
                seed,
                text_length,
                bias,
                piece=lexicon.piece,
                constraint=constraint,
                shares_noise=self._load_options.spec_draft_sampling == "probabilistic",
            ),
            output=Output(lexicon, options, streams=streams),
            bounds=self._bounds(options, is_constrained=constraint is not None),
            claim=self._claim(Cells(tokens, media), options, turn, blend),
            listener=listener,
            streams=streams,
            reports_progress=options.return_progress,
            shift=self._shift(Cells(tokens, media), options) if options.context_shift else None,
            encoder_input=encoder_input,
            media=media,
            blend=blend,
        )

    def _blend(self, options: RequestOptions) -> Blend:
        return self._model.adapters.blend(options.lora, options.control_vectors)

    def _claim(
        self, cells: Cells, options: RequestOptions, turn: Turn | None, blend: Blend
    ) -> Claim:
        tokens, media = cells
        boundaries: list[int] = []
        if self._loaded.rollback.needs_checkpoints and self._load_options.ctx_checkpoints:
            boundaries = turn.boundaries(tokens) if turn and not media else []
            boundaries = boundaries or turn_ends(tokens, self._vocabulary)
        cuts = {text_end(tokens, min(boundary, len(tokens) - 1)) for boundary in boundaries}
        return Claim(
            # A decoder's state depends on what was encoded, which its tokens do not tell.
            reuses=options.cache_prompt and not self._model.has_encoder,
            key=options.cache_key,
            slot=options.id_slot if options.id_slot >= 0 else None,
            shortest_move=0 if media else options.n_cache_reuse,
            boundaries=sorted(cuts - {0}),
            adapters=blend.labels,
        )

    def _shift(self, cells: Cells, options: RequestOptions) -> Shift | None:
        """Media are never dropped, so there is none if they fill the context."""
        size = self._loaded.ctx_size
        kept = len(cells.ids) if options.n_keep < 0 else options.n_keep + self._vocabulary.adds_bos
        kept = max(0, min(kept, size - _NEVER_KEPT))
        if cells.media and (kept := max(kept, cells.media[-1].end + 1)) > size - _NEVER_KEPT:
            return None
        return Shift(kept, min(options.n_discard or (size - kept) // 2, size - kept - 1))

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

    def _bounds(self, options: RequestOptions, *, is_constrained: bool) -> Bounds:
        load = self._load_options
        drafters = frozenset(drafter.name for drafter in self._loaded.drafters)
        if "auto" not in options.spec_type:
            drafters &= set().union(*map(meant_by, options.spec_type))
        if not is_constrained:
            drafters -= {Forced.name}
        n_max = load.draft_tokens if options.spec_n_max is None else options.spec_n_max
        n_max = min(n_max, self._loaded.draft_room) if drafters else 0
        n_min = load.spec_draft_n_min if options.spec_n_min is None else options.spec_n_min
        p_min = load.spec_draft_p_min if options.spec_p_min is None else options.spec_p_min
        return Bounds(drafters if n_max else frozenset(), n_max, min(n_min, n_max), p_min)


def _constraint(
    lexicon: Lexicon, prompt_length: int, options: RequestOptions, turn: Turn | None
) -> Constraint | None:
    grammar, budget = (turn.grammar, turn.budget) if turn else (requested_grammar(options), None)
    if not grammar and not budget:
        return None
    matcher = lexicon.matcher(grammar) if grammar else None
    is_lazy = options.grammar_lazy and options.constraint_name
    triggers = options.grammar_triggers if is_lazy else ()
    return Constraint(lexicon, prompt_length, matcher, triggers, budget)


def _file_defaults(model: Model) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, name in _FILE_DEFAULTS.items():
        with contextlib.suppress(OptionError):  # a bad default should not make a file unusable
            defaults |= RequestOptions.parse(
                {name: model.metadata(f"general.sampling.{key}")}
            ).given()
    return defaults
