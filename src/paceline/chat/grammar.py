"""The grammar of a whole reply: its thinking, and then its answer or its calls."""

from paceline.chat.formats import Spelling
from paceline.chat.lark import ANY, Rules
from paceline.chat.parser import Expectation
from paceline.chat.scanner import SOME_SPACE, SPACE, escape, loosely
from paceline.sampling.grammars import Grammar


def reply_grammar(
    expected: Expectation, answer: Grammar | None, *, must_call: bool, is_parallel: bool
) -> Grammar | None:
    """`answer` is what the request asks of the text. Without it or `must_call`, text is free until
    a call opens."""
    thinking = expected.thinking
    if not expected.calls and not (answer and thinking):
        return answer
    builder = _Builder(expected, is_parallel)
    rules = builder.rules
    is_free = not answer and not must_call

    def body(unless: str = "") -> str:
        if is_free:
            return builder.text_and_calls(unless)
        choices = [builder.calls_only()] if expected.calls else []
        if not must_call:
            prefix = rules.lexeme(loosely(thinking.answer)) if thinking and thinking.answer else ""
            choices.append(f"{prefix} @inner")
        return rules.either(choices)

    if not thinking:
        start = body()
    else:
        opening = "" if expected.is_thinking else SPACE * is_free + escape(thinking.opening)
        thought = rules.shortest(opening + ANY + escape(thinking.closing))
        start = f"{thought} {body()}" if is_free else f"{thought} {builder.space}? {body()}"
        if is_free:
            start += f" | {rules.lexeme(opening + ANY)}"
        for spelling in expected.interruptions:
            start += f" | {builder.calls_after(opening + ANY, spelling)}"
        if opening:
            start += f" | {body(unless=opening + ANY)}"
    uses_answer = answer is not None and not must_call
    origin = answer.origin if answer and uses_answer else "tools"
    return Grammar(origin, rules.text(start), answer if uses_answer else None)


class _Builder:
    def __init__(self, expected: Expectation, is_parallel: bool) -> None:
        self.rules = rules = Rules()
        self.space = rules.lexeme(SOME_SPACE)
        self._is_parallel = is_parallel
        self._spellings = expected.calls.spellings if expected.calls else ()
        self._arguments = {
            escape(name): expected.calls.arguments.rule(rules, schema)
            for name, schema in expected.tools.items()
            if expected.calls
        }

    def calls_only(self) -> str:
        calls = self.rules.either(
            [self._calls(each, SPACE + loosely(each.trigger)) for each in self._spellings]
        )
        return f"{calls}{'+' * self._is_parallel} {self.space}?"

    def calls_after(self, before: str, spelling: Spelling) -> str:
        trigger = self.rules.shortest(before + loosely(spelling.trigger))
        rest = f"({self.calls_only()} | {self.space}?)" if self._is_parallel else f"{self.space}?"
        return f"{trigger} {self._calls(spelling, '')} {rest}"

    def text_and_calls(self, unless: str) -> str:
        """`unless` is what the first stretch of text may not be."""
        rules = self.rules
        after = f"{self._after_text('')}* {rules.lexeme(ANY)}"
        rest = after if self._is_parallel else f"{self.space}?"
        return rules.either(
            [rules.lexeme(ANY, unless=unless), f"{self._after_text(unless)} {rest}"]
        )

    def _after_text(self, unless: str) -> str:
        rules, choices = self.rules, []
        for spelling in self._spellings:
            if spelling.trigger:
                trigger = rules.shortest(ANY + loosely(spelling.trigger), unless=unless)
                choices.append(f"{trigger} {self._calls(spelling, '')}")
                continue
            for name, arguments in self._arguments.items():
                head = rules.shortest(ANY + loosely(spelling.head.rstrip(), name), unless=unless)
                choices.append(f"{head} {self.space}? {arguments} {self._marker(spelling.tail)}")
        return rules.either(choices)

    def _calls(self, spelling: Spelling, before: str) -> str:
        """One call, or a section of them."""
        first = self._call(spelling, before)
        if not spelling.closing:
            return first
        more = f"{self._call(spelling, loosely(spelling.between))}*" if self._is_parallel else ""
        return f"{first} {more} {self._marker(spelling.closing)}"

    def _call(self, spelling: Spelling, before: str) -> str:
        heads = [
            f"{self.rules.lexeme(before + loosely(spelling.head, name))} {arguments}"
            for name, arguments in self._arguments.items()
        ]
        return self.rules.named(f"{self.rules.either(heads)} {self._marker(spelling.tail)}")

    def _marker(self, notation: str) -> str:
        return self.rules.lexeme(loosely(notation)) if notation else ""
