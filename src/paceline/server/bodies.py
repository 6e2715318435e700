"""What the bodies of all generating routes share: the request options, by llama-server's rules."""

import logging
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from paceline.options import RequestOptions
from paceline.options.speculation import MAX_DRAFT_TOKENS, canonical_drafters, meant_by
from paceline.server import limits
from paceline.server.errors import invalid

logger = logging.getLogger(__name__)

_SPECULATIVE = {
    f"speculative.{name}": f"spec_{name}" for name in ("type", "n_max", "n_min", "p_min")
}
_CLAMPED = {
    "temperature": (0, 1e30),
    "top_k": (0, 2**31),
    "mirostat": (0, 2),
    **dict.fromkeys(("top_p", "min_p", "xtc_probability", "xtc_threshold", "spec_p_min"), (0, 1)),
    **dict.fromkeys(("spec_n_max", "spec_n_min"), (0, MAX_DRAFT_TOKENS)),
}
_JSON_TYPES: dict[Any, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int, float), "an integer"),
    float: ((int, float), "a number"),
}
# A tool's picture stays in an agent's history, so refusing it would end the conversation.
UNSEEN = "[The result has an image or a file here, which this model cannot see.]"
NO_IMAGES = "an image needs a model with a projector (--mmproj), and a user or a tool to give it"
NO_SOURCE = "an image needs base64 data or a URL"
_RANDOM_SEED = 2**32 - 1  # as llama-server reports -1
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


class Body(BaseModel):
    """A null is the default, and a field that is not known is passed over."""

    model_config = ConfigDict(extra="allow", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return given(fields)


class GenerationBody(Body):
    stream: bool = False
    n: int = Field(1, ge=1)
    n_cmpl: int | None = Field(None, ge=1)
    timings_per_token: bool = False
    return_drafters: bool = False
    sse_ping_interval: float | None = Field(None, ge=-1, le=1e9)

    @property
    def choices(self) -> int:
        return self.n_cmpl or self.n


def request_keywords(fields: Mapping[str, Any], drafters: Sequence[str]) -> dict[str, Any]:
    """Of two spellings of one option, the later in its declaration counts."""
    spellings: dict[str, str] = {}
    values: dict[str, Any] = {}
    for field, name in {**RequestOptions.keywords(), **_SPECULATIVE}.items():
        if (value := fields.get(field)) is not None:
            spellings[name] = name if field in _SPECULATIVE else field
            values[name] = _checked(field, name, value)
    if isinstance(kinds := values.get("spec_type"), str):
        # Clients name whatever their last server had, which must not fail here.
        named = canonical_drafters(map(str.strip, kinds.split(",")))
        loaded = {"none", *drafters}
        values["spec_type"] = [name for name in named if meant_by(name) & loaded] or None
    if "json_schema" in values and values.get("response_format") == {"type": "json_object"}:
        del values["response_format"]
    return {spellings[name]: value for name, value in values.items()}


def _checked(field: str, name: str, value: Any) -> Any:
    annotation = RequestOptions.model_fields[name].annotation
    kinds = typing.get_args(annotation)
    kind = kinds[0] if type(None) in kinds else annotation
    if kind in _JSON_TYPES and type(value) not in _JSON_TYPES[kind][0]:
        raise invalid(field, f"it should be {_JSON_TYPES[kind][1]}")
    if name in limits.FIELD_SIZES:
        limits.check_size(name, value)
    match name:
        case "repeat_last_n" | "dry_penalty_last_n" if value < 0:
            raise invalid(field, "it should not be negative")
        case "top_logprobs" if value > limits.TOP_LOGPROBS:
            raise invalid(field, f"it should be at most {limits.TOP_LOGPROBS}")
        case "dry_sequence_breakers" if value == []:
            raise invalid(field, "it should not be empty")
        case _ if (name, value) in (("stop", []), ("lora", []), ("reasoning_budget", -1)):
            return None  # the server's own default
        case "json_schema" if value == {}:
            return {"type": "object"}
        case "seed":
            return -1 if value in (-1, _RANDOM_SEED) else value % 2**64
        case _ if name in _CLAMPED:
            return min(max(value, _CLAMPED[name][0]), _CLAMPED[name][1])
    return value


def given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def without_billing(messages: Sequence[Any]) -> Iterator[Any]:
    """Claude Code begins its system prompt with a line that is different in every request, after
    which no prefix could be reused."""
    for message in messages:
        match message:
            case {"role": "system", "content": str(text)}:
                message = {**message, "content": _BILLING_LINE.sub("", text)}
            case {"role": "system", "content": [{"text": str(text)} as first, *rest]}:
                text = _BILLING_LINE.sub("", text)
                message = {**message, "content": [{**first, "text": text}] * bool(text) + rest}
        yield message


def add_message(messages: list[dict[str, Any]], message: dict[str, Any]) -> None:
    """Where a protocol has an assistant's turn in several items, they become one message."""
    if not messages or not messages[-1]["role"] == message["role"] == "assistant":
        messages.append(message)
        return
    last = messages[-1]
    for key in ("content", "reasoning_content"):
        if text := message.get(key):
            last[key] = f"{last[key]}\n\n{text}" if last.get(key) else text
    if calls := message.get("tool_calls"):
        last.setdefault("tool_calls", []).extend(calls)


def image_part(source: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": source}}


def joined(parts: Sequence[str | dict[str, Any]], separator: str) -> str | list[Any]:
    """A message's content, which is one text unless it has media."""
    runs: list[Any] = []
    for part in parts:
        if runs and isinstance(runs[-1], str) and isinstance(part, str):
            runs[-1] += separator + part
        else:
            runs.append(part)
    return runs if any(isinstance(run, dict) for run in runs) else "".join(runs)


def function_tool(name: str, description: str, parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call_message(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@lru_cache(maxsize=32)
def warn_of_hosted_tool(kind: str) -> None:
    logger.warning("Tools of the type %.60r run at their provider, and are left out.", kind)
