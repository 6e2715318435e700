"""From the body of a request to OpenAI's Responses API, to a chat's messages and options."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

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

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class ContentPart(Body):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str = ""


class Item(Body):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ContentPart] = ""
    summary: list[ContentPart] = Field(default=[])
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = None
    input: str = ""
    output: str | list[ContentPart] | dict[str, Any] = ""


class ResponsesTool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    format: dict[str, Any] = Field({})
    tools: "list[ResponsesTool]" = Field([])


class Choice(Body):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: "list[Choice]" = Field([])


class ReasoningSettings(Body):
    effort: str | None = None


class TextSettings(Body):
    format: dict[str, Any] | None = None


class ResponsesBody(GenerationBody):
    input: str | list[Item]
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[ResponsesTool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    extra_params: dict[str, Any] = Field({})


class Origin(NamedTuple):
    """What a flattened tool was."""

    namespace: str
    tool: ResponsesTool


def flat_tools(body: ResponsesBody) -> dict[str, Origin]:
    """By the name that the model sees."""
    flat = {}
    for origin in _leaves(body.tools, ""):
        name = _flat_name(origin.namespace, origin.tool.name)
        if name in flat:
            raise invalid("tools", f"two are named {name!r:.80}")
        flat[name] = origin
    return flat


def _leaves(tools: list[ResponsesTool], namespace: str) -> Iterator[Origin]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _leaves(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield Origin(namespace, tool)
        else:
            warn_of_hosted_tool(tool.type)


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def chat_fields(body: ResponsesBody, tools: dict[str, Origin]) -> dict[str, Any]:
    for field in ("previous_response_id", "conversation"):
        if getattr(body, field):
            raise invalid(field, "responses are not stored, so send the whole input")
    choice: Any = body.tool_choice
    if isinstance(choice, Choice) and choice.type == "allowed_tools":
        allowed = {each.name for each in choice.tools}
        tools = {name: o for name, o in tools.items() if allowed & {o.namespace, o.tool.name}}
        choice = choice.mode
    elif isinstance(choice, Choice):
        names = [
            name
            for name, (namespace, tool) in tools.items()
            if tool.name == choice.name and choice.namespace in ("", namespace)
        ]
        choice = {"function": {"name": min(names, key=len, default=choice.name or choice.type)}}
    translated = {
        "max_tokens": body.max_output_tokens,
        "tools": [_definition(name, origin.tool) for name, origin in tools.items()],
        "tool_choice": choice,
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "response_format": body.text and body.text.format,
    }
    return (body.model_extra or {}) | given(translated) | body.extra_params


def _definition(name: str, tool: ResponsesTool) -> dict[str, Any]:
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters)
    grammar = tool.format.get("definition")
    form = f"\n\nThe input follows this grammar:\n{grammar}" if grammar else ""
    return function_tool(name, tool.description + form, _FREE_TEXT)


def chat_messages(body: ResponsesBody, sees_images: bool) -> list[dict[str, Any]]:
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    if len(items) > limits.MESSAGES:
        raise invalid("input", f"it has more than {limits.MESSAGES:,} items")
    for index, item in enumerate(items):
        if message := _message(item, f"input[{index}]", sees_images):
            add_message(messages, message)
    return messages


def _message(item: Item, where: str, sees_images: bool) -> dict[str, Any] | None:
    """None for what a hosted tool did."""
    name = _flat_name(item.namespace, item.name)
    match item.type:
        case "message" if item.role:
            content = _content(item.content, where, sees_images and item.role == "user")
            return {"role": item.role, "content": content}
        case "message":
            raise invalid(f"{where}.role", "it is missing")
        case "reasoning":
            thought = _content(item.content or item.summary, where, sees_images=False)
            return {"role": "assistant", "content": "", "reasoning_content": thought}
        case "function_call":
            return call_message(item.call_id, name, item.arguments)
        case "custom_tool_call":
            return call_message(item.call_id, name, {"input": item.input})
        case "function_call_output" | "custom_tool_call_output":
            content = _content(item.output, where, sees_images, is_result=True)
            return {"role": "tool", "tool_call_id": item.call_id, "content": content}
        case "item_reference":
            raise invalid(where, "responses are not stored, so send the item itself")
    warn_of_hosted_tool(item.type)
    return None


def _content(
    content: str | list[ContentPart] | dict[str, Any],
    where: str,
    sees_images: bool,
    *,
    is_result: bool = False,
) -> str | list[Any]:
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        raise invalid(where, "it should be text or a list of parts")

    def read(part: ContentPart) -> str | dict[str, Any]:
        if part.type in _TEXT_PARTS:
            return part.text or part.refusal
        if part.type == "input_image" and part.image_url and sees_images:
            return image_part(part.image_url)
        if is_result:
            return UNSEEN
        if part.type == "input_image":
            raise invalid(where, NO_SOURCE if sees_images else NO_IMAGES)
        raise invalid(where, f"only text and images are supported, not {part.type!r:.40}")

    return joined(list(map(read, content)), "\n")
