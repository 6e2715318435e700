"""The options that only a conversation has: its template's, its tools and its reasoning."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import field_validator

from paceline.options.base import Options, SwitchAsWord, option


class ChatOptions(Options):
    chat_template_kwargs: Mapping[str, Any] = option(
        {}, "Variables for the chat template, as a JSON object."
    )
    add_generation_prompt: bool = option(
        True, "If off, the prompt ends with the last message.", flag=False
    )
    prefill_assistant: bool = option(True, "Continue a final message of the assistant.")
    skip_chat_parsing: bool = option(False, "Leave reasoning and tool calls in the text.")

    tools: tuple[Mapping[str, Any], ...] = option(
        (), "Functions that the model may call, in OpenAI's form.", flag=False
    )
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] = option(
        "auto", "auto, none, required, or a function in OpenAI's form.", flag=False
    )
    parallel_tool_calls: bool | None = option(
        None, "Allow several calls in a reply; if unset, where the template can.", flag=False
    )

    reasoning: Annotated[Literal["on", "off", "auto"], SwitchAsWord] = option(
        "auto", "Whether the model thinks first; auto is on if its template can.", "-rea"
    )
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"] = option(
        "auto", "none leaves thinking in the text, and deepseek-legacy a copy.", variable="THINK"
    )
    reasoning_effort: str | None = option(None, "A level for the template; none is no thinking.")
    reasoning_budget: int = option(
        -1,
        "The most tokens of thinking; -1 is no limit.",
        "reasoning_budget_tokens thinking_budget_tokens",
        variable="THINK_BUDGET",
        ge=-1,
    )
    reasoning_budget_message: str = option(
        # A closing marker in mid-sentence is new to a model, which then often thinks again.
        "\n\nI have to stop thinking now, and reply.\n",
        "The last words of thinking that is cut short.",
        variable="THINK_BUDGET_MESSAGE",
    )
    reasoning_preserve: bool = option(True, "Ask the template to keep earlier turns' thinking.")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _usable_variables(cls, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(variables.get("enable_thinking", True), bool):
            raise ValueError("enable_thinking should be true or false")
        return variables

    @property
    def thinks(self) -> bool:
        is_wanted = self.reasoning != "off" and self.reasoning_effort != "none"
        return bool(self.chat_template_kwargs.get("enable_thinking", is_wanted))
