"""From a conversation to what the assistant's next turn needs: a prompt, a grammar and a parser."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from paceline.chat.arguments.plain import JsonArguments
from paceline.chat.attachments import SHOWN_MARKER, Attachments, interleaved
from paceline.chat.boundaries import message_boundaries
from paceline.chat.dialect import Dialect
from paceline.chat.formats import HERMES, CallFormat, Thinking
from paceline.chat.grammar import reply_grammar
from paceline.chat.history import fitted, fitted_tools, tool_instructions
from paceline.chat.messages import Message, checked_messages
from paceline.chat.parser import Expectation, Kind, ReplyParser
from paceline.chat.shield import Shield
from paceline.chat.template import ChatTemplate
from paceline.chat.tools import Tools, checked_tools
from paceline.errors import OptionError, PromptError
from paceline.media.medium import Medium
from paceline.native.arrays import Tokens
from paceline.native.vocabulary import Vocabulary
from paceline.options import RequestOptions
from paceline.options.media import MediaOptions
from paceline.sampling.budget import ThinkingBudget
from paceline.sampling.call_gate import CallGate
from paceline.sampling.grammars import Grammar, requested_grammar
from paceline.sampling.lexicon import Lexicon

logger = logging.getLogger(__name__)

_THINKING_AS: dict[str, tuple[Kind, ...]] = {
    "none": ("text",),
    "deepseek-legacy": ("reasoning", "text"),
}
# Templates that can keep old thinking do not agree on a name for the switch.
_DROPS_THINKING = ("clear_thinking", "truncate_history_thinking", "drop_thinking")
_GENERIC = HERMES._replace(name="generic", spellings=HERMES.spellings[:1])


@dataclass(frozen=True)
class Turn:
    text: str
    """With a plain marker in the place of each medium."""
    media: Sequence[Medium]
    parts: Callable[[], list[Tokens | Medium]]
    """The prompt's runs of tokens, none of them empty, and its media, in order."""
    tokenize: Callable[[], Tokens]
    """The tokens of its text alone."""
    boundaries: Callable[[Tokens], list[int]]
    """Where its messages lie among the prompt's tokens. Negative ones stand for media."""
    shown: frozenset[str]
    """Control tokens that the reply's markers are made of."""
    grammar: Grammar | None
    budget: ThinkingBudget | None
    parser: ReplyParser | None
    call_gate: Callable[[Lexicon], CallGate | None] = lambda lexicon: None
    unenforced: tuple[str, ...] = ()
    """Notes on what the reply's schema and the tools' schemas ask for, but no grammar enforces."""


class Chat:
    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        media: MediaOptions | None = None,
        check_medium: Callable[[Medium], object] = lambda medium: None,
    ) -> None:
        """`media` says which sources a message may name. Without it, the model takes only text."""
        self.template = template
        self.media = media
        self._vocabulary = vocabulary
        self._has_warned = False

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect.of(self.template)

    @cached_property
    def _shield(self) -> Shield:
        return Shield(self._vocabulary, self.template.source + self._markers)

    @cached_property
    def _markers(self) -> str:
        thinking, calls = self.dialect.thinking, self.dialect.calls or HERMES
        return "\0".join([*(thinking.markers if thinking else ()), *calls.markers])

    @cached_property
    def _marker_tokens(self) -> frozenset[str]:
        return frozenset(text for text in self._vocabulary.controls if text in self._markers)

    def turn(self, messages: Sequence[Message], options: RequestOptions) -> Turn:
        attachments = Attachments(self.media)
        conversation, tools = checked_messages(messages, attachments), checked_tools(options)
        if tools.callable and options.constraint_name in ("grammar", "regex"):
            raise OptionError(f"A {options.constraint_name} cannot be combined with tools.")
        if tools.callable and options.grammar_lazy:
            raise OptionError("grammar_lazy cannot be combined with tools.")
        rendered = self._render(conversation, tools, options)
        is_continued = conversation[-1]["role"] == "assistant" and options.prefill_assistant
        rendered, expected = self._expectation(
            rendered, conversation[-1]["content"] if is_continued else "", options
        )
        if tools.callable:
            expected = expected._replace(calls=self._call_format(tools), tools=tools.callable)
        is_parsed = any(expected) and not options.skip_chat_parsing
        thinking_as = _THINKING_AS.get(options.reasoning_format, ("reasoning",))
        shield, vocabulary = self._shield, self._vocabulary
        texts, media = attachments.texts(rendered), attachments.media(rendered)

        def render(marked: list[Message]) -> str:
            return shield.text("".join(attachments.texts(self._render(marked, tools, options))))

        def runs() -> list[Tokens]:
            return [shield.tokens(text) for text in texts]

        return Turn(
            text=shield.text(SHOWN_MARKER.join(texts)),
            media=media,
            parts=lambda: interleaved(runs(), media, vocabulary),
            tokenize=lambda: vocabulary.with_special(np.concatenate(runs())),
            boundaries=lambda tokens: message_boundaries(
                conversation, render, shield.text("".join(texts)), tokens, vocabulary
            ),
            shown=self._marker_tokens if any(expected) else frozenset(),
            grammar=self._grammar(expected, tools, options),
            budget=_budget(expected, options),
            parser=ReplyParser(expected, thinking_as) if is_parsed else None,
        )

    def _call_format(self, tools: Tools) -> CallFormat:
        return self.dialect.calls or (_GENERIC if tools.must_call else HERMES)

    def _render(self, conversation: list[Message], tools: Tools, options: RequestOptions) -> str:
        dialect, shield = self.dialect, self._shield
        if conversation[-1].get("tool_calls") and options.add_generation_prompt:
            raise PromptError(
                "The last message has tool_calls and cannot be continued; add the tools' results."
            )
        # The system message is the application's own, and may use control tokens on purpose.
        conversation = [
            message
            if message["role"] == "system"
            else shield.wedged(message, self._markers if message["role"] == "assistant" else "")
            for message in conversation
        ]
        variables, instructions = _variables(options, dialect.thinking), ""
        definitions = shield.wedged(tools.definitions)
        if definitions and dialect.calls and dialect.lists_tools:
            variables["tools"] = fitted_tools(definitions, dialect)
        elif tools.callable:
            instructions = self._instructions(definitions)
        rendered = self.template.render(
            fitted(conversation, dialect, instructions),
            **variables | dict(options.chat_template_kwargs),
        )
        if options.add_generation_prompt and dialect.calls and dialect.calls.reopening:
            closing, opening = dialect.calls.reopening
            return rendered + opening if rendered.endswith(closing) else rendered
        return rendered

    def _instructions(self, definitions: list[dict[str, Any]]) -> str:
        calls = self.dialect.calls or HERMES
        if not isinstance(calls.arguments, JsonArguments):
            raise OptionError("Invalid tools: the model's chat template drops their definitions.")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The chat template has no tools that Paceline can use, so they are described in "
                "the system message, in the %s format.",
                calls.name,
            )
        return tool_instructions(definitions, calls)

    def _expectation(
        self, rendered: str, begun: str, options: RequestOptions
    ) -> tuple[str, Expectation]:
        """`begun` is what the assistant has already said. The prompt may get a closing marker."""
        if not (thinking := self.dialect.thinking):
            return rendered, Expectation()
        noise = tuple(filter(None, (thinking.answer, *thinking.noise)))
        end = rendered.rstrip()
        is_open = end.endswith(thinking.opening) or (
            thinking.opening in begun and thinking.closing not in begun
        )
        if is_open and not begun and not options.thinks:
            return rendered + thinking.closing, Expectation(noise=noise)
        # Harmony closes its thinking with what opens any message, so there that says nothing.
        is_closed = end.endswith(thinking.closing) and not thinking.has_channels
        if not is_open and (begun or is_closed):
            return rendered, Expectation(noise=noise)
        return rendered, Expectation(thinking, is_open, noise)

    def _grammar(
        self, expected: Expectation, tools: Tools, options: RequestOptions
    ) -> Grammar | None:
        answer = requested_grammar(options)
        if options.grammar_lazy and answer:
            return answer
        is_parallel = options.parallel_tool_calls is not False and not tools.is_named
        return reply_grammar(
            expected,
            answer,
            must_call=tools.must_call,
            is_parallel=is_parallel and self.dialect.has_parallel_calls,
        )


def _variables(options: RequestOptions, thinking: Thinking | None) -> dict[str, Any]:
    variables: dict[str, Any] = {
        "add_generation_prompt": options.add_generation_prompt,
        "continues": options.prefill_assistant,
        "preserve_thinking": options.reasoning_preserve,
        **dict.fromkeys(_DROPS_THINKING, not options.reasoning_preserve),
    }
    if thinking or options.reasoning != "auto" or not options.thinks:
        variables["enable_thinking"] = options.thinks
    if options.reasoning_effort not in (None, "none", "default"):
        variables["reasoning_effort"] = options.reasoning_effort
    return variables


def _budget(expected: Expectation, options: RequestOptions) -> ThinkingBudget | None:
    if not (thinking := expected.thinking):
        return None
    return ThinkingBudget(
        "" if expected.is_thinking else thinking.opening,
        thinking.closing,
        options.reasoning_budget_message,
        options.reasoning_budget if options.thinks else 0,
        other_closings=[each.trigger for each in expected.interruptions],
    )
