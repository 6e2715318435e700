"""How each family of models writes its tool calls.

These descriptions are all that the parser and the grammar know of a family. Markers are in the
notation of `scanner.loosely`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from paceline.chat.arguments.base import Arguments
from paceline.chat.arguments.gemma import GemmaArguments
from paceline.chat.arguments.nested import NestedArguments
from paceline.chat.arguments.plain import JsonArguments
from paceline.chat.arguments.python import PythonArguments, python_arguments
from paceline.chat.arguments.tagged import TaggedArguments
from paceline.chat.scanner import plainly
from paceline.chat.thinking import HARMONY_BODY


class Spelling(NamedTuple):
    """trigger head ARGUMENTS tail, and with a `closing`: (between head ARGUMENTS tail)* closing."""

    trigger: str
    """From here on, the grammar holds. Without one, it takes a whole head with a tool's name."""
    head: str
    tail: str = ""
    between: str = ""
    closing: str = ""


class CallFormat(NamedTuple):
    name: str
    spellings: tuple[Spelling, ...]
    arguments: Arguments = JsonArguments()
    variants: tuple[Spelling, ...] = ()
    """Spellings that its models slip into. They are read in free text, but never forced."""
    sign: str = ""
    """A text that gives its templates away where they write no calls, or write another format's."""
    write_arguments: Callable[[Mapping[str, Any]], str] = partial(json.dumps, ensure_ascii=False)
    """For a template that writes no calls."""
    ends_thinking: bool = False
    """Whether its models may begin a call without closing their thinking first."""
    noise: tuple[str, ...] = ()
    """Markers that are no part of the text."""
    prompted: str = ""
    """The start of its markers, if the prompt has already written that for the first one."""
    reopening: tuple[str, str] | None = None
    """After a tool's result, its template may close the model's turn with the first of these and
    open no other. The second opens one."""

    @property
    def all_spellings(self) -> tuple[Spelling, ...]:
        return self.spellings + self.variants

    @property
    def first_spellings(self) -> tuple[Spelling, ...]:
        """What is left of its spellings at the start of a reply, if the prompt has begun them."""
        spellings = self.spellings if self.prompted else ()
        return tuple(s._replace(head=s.head.removeprefix(self.prompted)) for s in spellings)

    @property
    def markers(self) -> tuple[str, ...]:
        parts = (part for each in self.all_spellings for part in each)
        return (*parts, *self.arguments.markers, *self.noise)

    def written(self, calls: Sequence[tuple[str, str]]) -> str:
        """The usual text of these calls, each a tool's name and its written arguments."""
        trigger, head, tail, between, closing = self.spellings[0]
        texts = [
            plainly(head, name, str(index)) + arguments + plainly(tail)
            for index, (name, arguments) in enumerate(calls)
        ]
        separator = between if closing else f"\n{trigger}"
        return plainly(trigger) + plainly(separator).join(texts) + plainly(closing)


_NAMED = '{« »"name": "{name}", "arguments": '
_FENCE = "```«json»«xml»\n"
_CLOSE = "« »}"
_FUNCTION_TAG = Spelling("<function=", "{name}> ", " </function>")

HERMES = CallFormat(
    "Hermes",
    (Spelling("<tool_call>", f"\n{_NAMED}", f"{_CLOSE}\n</tool_call>"),),
    variants=(
        Spelling("<tool_call>", f"\n{_FENCE}{_NAMED}", f"{_CLOSE}\n```\n</tool_call>"),
        Spelling(
            f"{_FENCE}<tool_call>",
            f"\n{_NAMED}",
            f"{_CLOSE}\n</tool_call>",
            between="\n<tool_call>",
            closing="\n```",
        ),
        _FUNCTION_TAG,
        Spelling('<function name="', '{name}"> ', " </function>"),
    ),
    sign='<tool_call> {"name"',
)


def _json_list(name: str, before: str, after: str = "", *, sign: str = "") -> CallFormat:
    """A JSON array of objects, each with a name, arguments and perhaps an id."""
    tail = f'«, "id": "{{id}}"»{_CLOSE}'
    spelling = Spelling(f"{before}« »[", f"« »{_NAMED}", tail, ", ", f"« »]{after}")
    return CallFormat(name, (spelling,), sign=sign)


def _deepseek(name: str, head: str, tail: str) -> CallFormat:
    head, tail = f"« »<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    spelling = Spelling("<｜tool▁calls▁begin｜>", head, tail, closing="« »<｜tool▁calls▁end｜>")
    return CallFormat(name, (spelling,))


def _section(name: str, tag: str, head: str, arguments: Arguments) -> CallFormat:
    """All calls inside one pair of tags."""
    return CallFormat(name, (Spelling(f"<{tag}>", f"\n{head}", closing=f"\n</{tag}>"),), arguments)


def _dsml(name: str, section: str) -> CallFormat:
    tag = '<｜DSML｜parameter name="{name}" string='
    arguments = TaggedArguments(
        f'{tag}"true">', "</｜DSML｜parameter>", "</｜DSML｜invoke>", f'{tag}"false">'
    )
    head = '<｜DSML｜invoke name="{name}">'
    return _section(name, f"｜DSML｜{section}", head, arguments)._replace(ends_thinking=True)


def _keys_and_values(tag: str) -> TaggedArguments:
    """GLM's arguments. `tag` makes a tag's full name of its plain one."""
    key, value, call = map(tag.format, ("arg_key", "arg_value", "tool_call"))
    return TaggedArguments(f"<{key}>{{name}}</{key}> <{value}>", f"</{value}>", f"</{call}>")


_GLM = CallFormat("GLM", (Spelling("<tool_call>", "{name}"),), _keys_and_values("{}"))
_MINIMAX = "]<]minimax[>["

CALL_FORMATS = (
    HERMES,
    CallFormat(
        "tagged Qwen",
        (Spelling("<tool_call>", "\n<function={name}>", "\n</tool_call>"),),
        TaggedArguments("<parameter={name}>\n", "\n</parameter>", "</function>"),
        ends_thinking=True,
    ),
    CallFormat(
        "Llama 3",
        (
            Spelling(
                "",
                '«<|python_tag|>»{« »«"type": "function", »"name": "{name}", "parameters": ',
                _CLOSE,
            ),
        ),
    ),
    CallFormat(
        "Mistral", (Spelling("[TOOL_CALLS]", "{name}«[CALL_ID]{id}»[ARGS]"),), ends_thinking=True
    ),
    _json_list("Mistral Nemo", "[TOOL_CALLS]"),
    CallFormat(
        "Harmony",
        (
            Spelling("<|channel|>commentary to=functions.", f"{{name}}{HARMONY_BODY}"),
            Spelling("<|channel|>analysis to=functions.", f"{{name}}{HARMONY_BODY}"),
            Spelling("to=functions.", f"{{name}}<|channel|>{{id}}{HARMONY_BODY}"),
        ),
    ),
    CallFormat(
        "Gemma 4",
        (Spelling("<|tool_call>", "call:{name}", "<tool_call|>"),),
        GemmaArguments(),
        ends_thinking=True,
        reopening=("<turn|>\n", "<|turn>model\n"),
    ),
    _deepseek("DeepSeek R1", "function<｜tool▁sep｜>{name}\n```json\n", "\n```"),
    _deepseek("DeepSeek V3.1", "{name}<｜tool▁sep｜>", ""),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    _GLM,
    _GLM._replace(name="Ling", sign="<role>ASSISTANT</role>", ends_thinking=True),
    _section(
        "Hunyuan 3",
        "tool_calls:opensource",
        "<tool_call:opensource>{name}<tool_sep:opensource>",
        _keys_and_values("{}:opensource"),
    ),
    _section("IFM", "ifm|tool_calls", "<ifm|tool_call>{name}", _keys_and_values("ifm|{}")),
    CallFormat(
        "MiniMax M1",
        (Spelling("<tool_calls>", f"\n{_NAMED}", _CLOSE, closing="\n</tool_calls>"),),
    ),
    _section(
        "MiniMax M2",
        "minimax:tool_call",
        '<invoke name="{name}">',
        TaggedArguments('<parameter name="{name}">', "</parameter>", "</invoke>"),
    ),
    CallFormat(
        "MiniMax M3",
        (
            Spelling(
                f"{_MINIMAX}<tool_call>",
                f'\n{_MINIMAX}<invoke name="{{name}}">',
                closing=f"\n{_MINIMAX}</tool_call>",
            ),
        ),
        NestedArguments(_MINIMAX, end="invoke"),
    ),
    CallFormat(
        "Seed",
        (Spelling("<seed:tool_call>", "\n<function={name}>", "\n</seed:tool_call>"),),
        TaggedArguments("<parameter={name}>", "</parameter>", "</function>"),
    ),
    CallFormat(
        "LFM2",
        (Spelling("<|tool_call_start|>« »[", "« »{name}(", "", ", ", "« »]<|tool_call_end|>"),),
        PythonArguments(),
        sign="List of tools: «<|tool_list_start|>»[",
        write_arguments=python_arguments,
    ),
    CallFormat(
        "Kimi K2",
        (
            Spelling(
                "<|tool_calls_section_begin|>",
                "« »<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
                "« »<|tool_call_end|>",
                closing="« »<|tool_calls_section_end|>",
            ),
        ),
        sign="<|tool_calls_section_begin|>",
        ends_thinking=True,
    ),
    CallFormat(
        "Kimi K3",
        (
            Spelling(
                "«<|open|>response<|sep|><|close|>response<|sep|>»<|open|>tools<|sep|>",
                '<|open|>call tool="{name}"« index="{id}"»<|sep|>',
                closing="<|close|>tools<|sep|>",
            ),
        ),
        TaggedArguments(
            '<|open|>argument key="{name}" type="string"<|sep|>',
            "<|close|>argument<|sep|>",
            "<|close|>call<|sep|>",
            '<|open|>argument key="{name}" type="{id}"<|sep|>',
        ),
    ),
    CallFormat(
        "Cohere",
        (
            Spelling(
                "<|START_ACTION|> [",
                ' { "tool_call_id": "{id}", "tool_name": "{name}", "parameters": ',
                _CLOSE,
                between=",",
                closing=" ]<|END_ACTION|>",
            ),
        ),
    ),
    _json_list("Granite 3", "<|tool_call|>", sign="<|tool_call|> followed by a JSON list"),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    # The token that closes its list ends the reply.
    CallFormat("Apertus", (Spelling("<|tools_prefix|>[", '{"{name}": ', _CLOSE, ", ", "]"),)),
    CallFormat(
        "GigaChat 3",
        (Spelling("<|message_sep|> function call<|role_sep|>", f"\n{_NAMED}", _CLOSE),),
        noise=("<|message_sep|>",),
    ),
    CallFormat("GigaChat 3.1", (Spelling("<|function_call|>", _NAMED, _CLOSE),)),
    CallFormat("Functionary 3.1", (_FUNCTION_TAG,)),
    CallFormat(
        "Functionary 3.2", (Spelling("", ">>>{name}␣"),), noise=(">>>all␣",), prompted=">>>"
    ),
    CallFormat(
        "MiniCPM 5",
        (Spelling('<function name="', '{name}">'),),
        TaggedArguments(
            '<param name="{name}">', "</param>", "</function>", wrapper=("<![CDATA[", "]]>")
        ),
    ),
    CallFormat(
        "Muse",
        (
            Spelling(
                "«<|eom|><|start|>assistant»« to={id}<|message|>»<atem:function_calls>",
                '\n<atem:invoke name="{name}">',
                closing="\n</atem:function_calls>",
            ),
        ),
        TaggedArguments('<atem:parameter name="{name}">', "</atem:parameter>", "</atem:invoke>"),
    ),
    CallFormat(
        "Inkling",
        (
            Spelling(
                "«<|message_model|>»«{id}»<|content_invoke_tool_json|>",
                '{ "name": "{name}", "args": ',
                f"{_CLOSE}<|end_message|>",
            ),
        ),
    ),
    CallFormat(
        "Solar",
        (
            Spelling(
                "«<|tool_calls|>»<|tool_call:begin|>",
                "{id}<|tool_call:name|>{name}<|tool_call:args|>",
                "<|tool_call:end|>",
            ),
        ),
    ),
)
