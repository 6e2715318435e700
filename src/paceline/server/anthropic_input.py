"""From the body of a request to Anthropic's Messages API, to a chat's messages and options."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from paceline.server import limits
from paceline.server.bodies import Body, GenerationBody, given
from paceline.server.errors import invalid
from paceline.server.messages import (
    NO_IMAGES,
    NO_SOURCE,
    UNSEEN,
    add_message,
    call_message,
    function_tool,
    image_part,
    joined,
    warn_of_hosted_tool,
)

_MEDIA = ("image", "document")


class ContentBlock(Body):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[ContentBlock] | dict[str, Any]" = ""
    source: dict[str, Any] | str = ""


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class AnthropicTool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] = Field({})


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingSettings(Body):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Body):
    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesBody(GenerationBody):
    messages: list[InputMessage] = Field(max_length=limits.MESSAGES)
    system: str | list[ContentBlock] = ""
    max_tokens: int = Field(4096, ge=0)
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] = Field([])
    tool_choice: ToolChoice | None = None
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig | None = None
    extra_params: dict[str, Any] = Field({})


def chat_fields(body: MessagesBody) -> dict[str, Any]:
    limiting = {"max_tokens": body.max_tokens, "stop": body.stop_sequences}
    fields = (body.model_extra or {}) | given(limiting)
    for tool in body.tools:
        if tool.type == "custom":
            definition = function_tool(tool.name, tool.description, tool.input_schema)
            fields.setdefault("tools", []).append(definition)
        else:
            warn_of_hosted_tool(tool.type)
    if choice := body.tool_choice:
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        fields["tool_choice"] = choices.get(choice.type, choice.type)
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if thinking := body.thinking:
        # Agents ask for thinking unbidden, which must not overrule --reasoning off.
        switch = "off" if thinking.type == "disabled" else None
        fields |= given({"reasoning": switch, "reasoning_budget": thinking.budget_tokens})
    if config := body.output_config:
        fields |= given({"reasoning_effort": config.effort, "response_format": config.format})
    return fields | body.extra_params


def chat_messages(body: MessagesBody, sees_images: bool) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if body.system:
        messages.append(
            {"role": "system", "content": _content(body.system, "system", sees_images=False)}
        )
    for index, message in enumerate(body.messages):
        for part in _parts(message, f"messages[{index}].content", sees_images):
            add_message(messages, part)
    return messages


def _parts(message: InputMessage, where: str, sees_images: bool) -> Iterator[dict[str, Any]]:
    """Tool results come before the rest of their message, as the API demands of its clients."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    for block in message.content:
        if block.type == "tool_result":
            content = _content(block.content, where, sees_images, is_result=True)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        elif block.type == "thinking" and message.role == "assistant":
            yield {"role": "assistant", "content": "", "reasoning_content": block.thinking}
        elif block.type == "tool_use":
            yield call_message(block.id, block.name, block.input)
    text = _content(message.content, where, sees_images and message.role == "user")
    if text or not any(block.type == "tool_result" for block in message.content):
        yield {"role": message.role, "content": text}


def _content(
    content: str | list[ContentBlock] | dict[str, Any],
    where: str,
    sees_images: bool,
    *,
    is_result: bool = False,
) -> str | list[Any]:
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        raise invalid(where, "it should be text or a list of blocks")
    parts: list[Any] = []
    for block in content:
        match block.type, block.source:
            case "document", {"type": "text", "data": str(text)}:
                parts.append(text)
            case "image", {"data": str(source)} | {"url": str(source)} if sees_images:
                parts.append(image_part(source))
            case kind, _ if kind in _MEDIA and is_result:
                parts.append(UNSEEN)
            case "image", _:
                raise invalid(where, NO_SOURCE if sees_images else NO_IMAGES)
            case "document", _:
                raise invalid(where, "only documents of plain text are supported")
            case _:
                parts.append(block.text or block.tool_name)
    return joined(list(filter(None, parts)), "\n\n")
