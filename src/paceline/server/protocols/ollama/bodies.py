"""The request bodies of Ollama's API, and their translation to Paceline's options and messages."""

import math
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from paceline.server import limits
from paceline.server.bodies import Array, Body, GenerationBody, drop_nones
from paceline.server.wire import Json

_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_DURATION_PART = rf"({_NUMBER})({'|'.join(_SECONDS_IN)})"
_MAX_DURATION_LENGTH = 64
_MAX_KEEP_ALIVE_SECONDS = 1e9  # any longer is forever
_RENAMED_OPTIONS = {"num_predict": "max_tokens", "num_keep": "n_keep"}


def parse_keep_alive(value: float | str) -> float:
    """Convert a number of seconds, or a duration such as "1h30m", to seconds.

    A negative one means forever, and gives infinity.
    """
    if isinstance(value, str):
        pattern = rf"[+-]?(?:{_NUMBER}|(?:{_DURATION_PART})+)"
        if len(value) > _MAX_DURATION_LENGTH or not re.fullmatch(pattern, value):
            raise ValueError('it should be a number of seconds, or a duration such as "5m"')
        parts = re.findall(_DURATION_PART, value) or [(value.lstrip("+-"), "s")]
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
        value = -seconds if value.startswith("-") else seconds
    return value if 0 <= value <= _MAX_KEEP_ALIVE_SECONDS else math.inf


class OllamaBody(Body):
    """The fields of every request that uses a model."""

    model: str = ""
    keep_alive: Annotated[float | str, AfterValidator(parse_keep_alive)] | None = None

    @property
    def keep_alive_seconds(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)


class OllamaGenerationBody(OllamaBody, GenerationBody):
    stream: bool = True
    n: Literal[1] = 1
    n_cmpl: Literal[1] | None = None
    options: Json = Field({})
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def option_fields(self, defaults: Json) -> Json:
        """Translate the request's settings, over a Modelfile's `defaults`, to Paceline's names."""
        given = defaults | drop_nones(self.options)
        fields = {_RENAMED_OPTIONS.get(name, name): value for name, value in given.items()}
        # To Ollama, 0 is no limit too, and -2 fills the context, as no limit does here.
        if fields.get("max_tokens") in (0, -2):
            fields["max_tokens"] = -1
        if self.format == "json":
            fields["response_format"] = {"type": "json_object"}
        elif self.format:
            fields["json_schema"] = self.format
        if self.think is not None:
            fields["reasoning"] = "on" if self.think else "off"
        if isinstance(self.think, str) and self.think:
            fields["reasoning_effort"] = self.think
        if self.logprobs:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        return fields


class OllamaMessage(Body):
    role: str
    content: str = ""
    thinking: str = ""
    images: Array[str] = Field(default=[])
    tool_calls: Array[Json] = Field(default=[])
    tool_name: str | None = None
    tool_call_id: str | None = None

    def as_chat_message(self) -> Json:
        images = [{"type": "image_url", "image_url": {"url": image}} for image in self.images]
        message = {
            "role": self.role,
            "content": [*images, {"type": "text", "text": self.content}]
            if images
            else self.content,
            "reasoning_content": self.thinking or None,
            "tool_calls": self.tool_calls or None,
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }
        return drop_nones(message)


class OllamaChatBody(OllamaGenerationBody):
    messages: Array[OllamaMessage] = Field([], max_length=limits.MAX_MESSAGES)
    tools: Array[Json] = Field([])

    def option_fields(self, defaults: Json) -> Json:
        return super().option_fields(defaults) | ({"tools": self.tools} if self.tools else {})


class OllamaGenerateBody(OllamaGenerationBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Array[str] = Field([])
    raw: bool = False
    template: str = ""
    context: Array[int] = Field([])


class OllamaEmbedBody(OllamaBody):
    input: str | Array[str] = ""
    truncate: bool = True
    dimensions: int = 0


class OllamaEmbeddingsBody(OllamaBody):
    prompt: str = ""
