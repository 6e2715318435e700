"""The request options that only chats have: the chat template, tools and reasoning."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from paceline.options.base import Accepts, Options, SwitchAsWord, option
from paceline.options.python_types import describe_function

_Tool = Annotated[
    Mapping[str, Any],
    BeforeValidator(lambda tool: describe_function(tool) if callable(tool) else tool),
    Accepts("Mapping[str, Any] | Callable[..., Any]"),
]


class ChatOptions(Options):
    topic = "Chat, tools and reasoning"

    chat_template_kwargs: Mapping[str, Any] = option(
        {}, "Pass these variables to the chat template. As a flag, give a JSON object."
    )
    add_generation_prompt: bool = option(
        True,
        "Open an assistant turn after the last message. If off, the prompt ends with that message.",
        flag=False,
    )
    prefill_assistant: bool = option(True, "If the last message is the assistant's, continue it.")
    skip_chat_parsing: bool = option(False, "Leave reasoning and tool calls in the reply's text.")

    tools: tuple[_Tool, ...] = option(
        (),
        "The model may call these tools, given in OpenAI's format or as Python functions.",
        flag=False,
    )
    tool_choice: Literal["auto", "none", "required"] | _Tool = option(
        "auto",
        "Whether the model may, must not or must call a tool. To require a certain one, name it "
        "in OpenAI's format, or give its Python function.",
        flag=False,
    )
    parallel_tool_calls: bool | None = option(
        None,
        "Allow several tool calls in one reply. If unset, they are allowed where the chat "
        "template supports them.",
        flag=False,
    )

    reasoning: Annotated[Literal["on", "off", "auto"], SwitchAsWord] = option(
        "auto",
        "Let the model reason before it replies. auto is on if its chat template supports that.",
        "-rea",
    )
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"] = option(
        "auto",
        "Choose where reasoning is returned. none leaves it in the reply's text, deepseek-legacy "
        "returns it both there and on its own, and the others only on its own.",
        env="THINK",
    )
    reasoning_effort: str | None = option(
        None, "Pass this reasoning effort to the chat template. none turns reasoning off."
    )
    reasoning_budget: int = option(
        -1,
        "Reasoning may take at most this many tokens. -1 is no limit.",
        "reasoning_budget_tokens thinking_budget_tokens",
        env="THINK_BUDGET",
        ge=-1,
    )
    reasoning_budget_message: str = option(
        # Models often resume reasoning if its end marker comes in mid-sentence.
        "\n\nI have to stop thinking now, and reply.\n",
        "Append this text to reasoning that the budget cuts short.",
        env="THINK_BUDGET_MESSAGE",
    )
    reasoning_preserve: bool = option(
        True, "Ask the chat template to keep the reasoning of earlier turns."
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_enable_thinking(cls, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(variables.get("enable_thinking", True), bool):
            raise ValueError("enable_thinking should be true or false")
        return variables

    @property
    def thinks(self) -> bool:
        """Whether reasoning is on. `enable_thinking` in `chat_template_kwargs` takes precedence."""
        is_wanted = self.reasoning != "off" and self.reasoning_effort != "none"
        return bool(self.chat_template_kwargs.get("enable_thinking", is_wanted))
