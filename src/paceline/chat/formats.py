"""How each family of models writes its calls and its thinking.

These descriptions are all that the parser and the grammar know of a family. Markers are in the
notation of `scanner.loosely`.
"""

from typing import NamedTuple

from paceline.chat.arguments.base import Arguments
from paceline.chat.arguments.gemma import GemmaArguments
from paceline.chat.arguments.plain import JsonArguments
from paceline.chat.arguments.tagged import TaggedArguments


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
    ends_thinking: bool = False
    """Whether its models may begin a call without closing their thinking first."""
    needs_text_defaults: bool = False
    """Whether its template fails on a choice whose default is not a string."""
    reopening: tuple[str, str] | None = None
    """After a tool's result, its template may close the model's turn with the first of these and
    open no other. The second opens one."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(part for each in self.spellings for part in each), *self.arguments.markers)


class Thinking(NamedTuple):
    opening: str
    closing: str
    answer: str = ""
    """What the answer begins with."""
    noise: tuple[str, ...] = ()
    """Other markers that are no part of it."""

    @property
    def has_channels(self) -> bool:
        """Whether a reply is a series of messages, as in Harmony, any of which may be thinking."""
        return bool(self.answer)

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.closing, self.answer, *self.noise)


_NAMED = '{« »"name": "{name}", "arguments": '
_FENCE = "```«json»«xml»\n"
_CLOSE = "« »}"

HERMES = CallFormat(
    "Hermes",
    (
        Spelling("<tool_call>", f"\n{_NAMED}", f"{_CLOSE}\n</tool_call>"),
        Spelling("<tool_call>", f"\n{_FENCE}{_NAMED}", f"{_CLOSE}\n```\n</tool_call>"),
        Spelling(
            f"{_FENCE}<tool_call>",
            f"\n{_NAMED}",
            f"{_CLOSE}\n</tool_call>",
            between="\n<tool_call>",
            closing="\n```",
        ),
        Spelling("<function=", "{name}> ", " </function>"),
        Spelling('<function name="', '{name}"> ', " </function>"),
    ),
)


def _deepseek(name: str, head: str, tail: str) -> CallFormat:
    head, tail = f"« »<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    spelling = Spelling("<｜tool▁calls▁begin｜>", head, tail, closing="« »<｜tool▁calls▁end｜>")
    return CallFormat(name, (spelling,))


def _dsml(name: str, section: str) -> CallFormat:
    head, tag = '\n<｜DSML｜invoke name="{name}">', '<｜DSML｜parameter name="{name}" string='
    return CallFormat(
        name,
        (Spelling(f"<｜DSML｜{section}>", head, closing=f"\n</｜DSML｜{section}>"),),
        TaggedArguments(
            f'{tag}"true">', "</｜DSML｜parameter>", "</｜DSML｜invoke>", f'{tag}"false">'
        ),
    )


# Without a space, "json" would be read as the end of the tool's name.
_HARMONY_TYPE = "« <|constrain|> json»«␣json»<|message|>"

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
    CallFormat("Mistral", (Spelling("[TOOL_CALLS]", "{name}«[CALL_ID]{id}»[ARGS]"),)),
    CallFormat(
        "Mistral Nemo",
        (Spelling("[TOOL_CALLS] [", f"« »{_NAMED}", f'«, "id": "{{id}}"»{_CLOSE}', ", ", "« »]"),),
    ),
    CallFormat(
        "Harmony",
        (
            Spelling("<|channel|>commentary to=", f"functions.{{name}}{_HARMONY_TYPE}"),
            Spelling("<|channel|>analysis to=", f"functions.{{name}}{_HARMONY_TYPE}"),
            Spelling("to=functions.", f"{{name}}<|channel|>commentary{_HARMONY_TYPE}"),
        ),
        needs_text_defaults=True,
    ),
    CallFormat(
        "Gemma 4",
        (Spelling("<|tool_call>", "call:{name}", "<tool_call|>"),),
        GemmaArguments(),
        reopening=("<turn|>\n", "<|turn>model\n"),
    ),
    _deepseek("DeepSeek R1", "function<｜tool▁sep｜>{name}\n```json\n", "\n```"),
    _deepseek("DeepSeek V3.1", "{name}<｜tool▁sep｜>", ""),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    CallFormat(
        "GLM",
        (Spelling("<tool_call>", "{name}"),),
        TaggedArguments("<arg_key>{name}</arg_key> <arg_value>", "</arg_value>", "</tool_call>"),
    ),
    CallFormat(
        "MiniMax M2",
        (
            Spelling(
                "<minimax:tool_call>", '\n<invoke name="{name}">', closing="\n</minimax:tool_call>"
            ),
        ),
        TaggedArguments('<parameter name="{name}">', "</parameter>", "</invoke>"),
    ),
    CallFormat(
        "Seed",
        (Spelling("<seed:tool_call>", "\n<function={name}>", "\n</seed:tool_call>"),),
        TaggedArguments("<parameter={name}>", "</parameter>", "</function>"),
    ),
)

_NEXT_MESSAGE = "<|end|><|start|>assistant"

# By a text that gives the template away.
THINKING = {
    "<|channel|>analysis": Thinking(
        "<|channel|>analysis<|message|>",
        _NEXT_MESSAGE,
        f"<|channel|>final{_HARMONY_TYPE}",
        ("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
    ),
    "<|channel>thought": Thinking("<|channel>thought", "<channel|>"),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
    "<|START_THINKING|>": Thinking(
        "<|START_THINKING|>", "<|END_THINKING|>", noise=("<|START_RESPONSE|>", "<|END_RESPONSE|>")
    ),
    **{
        f"</{tag}>": Thinking(f"<{tag}>", f"</{tag}>")
        for tag in ("seed:think", "mm:think", "ifm|think", "think")
    },
}
