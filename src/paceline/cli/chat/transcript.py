"""A chat's messages: which of them fit in the context, and saving them to a file."""

import base64
import bisect
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from paceline.chat import Message
from paceline.errors import PromptError
from paceline.media.formats import detect_format
from paceline.media.items import MediaItem
from paceline.storage import atomic_write
from paceline.textfiles import read_text


@dataclass(frozen=True)
class Transcript:
    """A system prompt, and all the messages after it. The model sees those from `start` on."""

    system: Any = ""
    messages: list[Message] = field(default_factory=list)
    start: int = 0

    def prompt(self, start: int | None = None) -> list[Message]:
        """The messages to give the model. `start` replaces the transcript's own."""
        system: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        return system + self.messages[self.start if start is None else start :]

    def turn_starts(self) -> list[int]:
        """The index of each of the user's messages."""
        return [index for index, each in enumerate(self.messages) if each["role"] == "user"]

    def first_that_fits(self, count_tokens: Callable[[list[Message]], int], limit: int) -> int:
        """Find the oldest turn from which the prompt is within `limit`, or else the last turn."""
        starts = [index for index in self.turn_starts() if index >= self.start]

        def fits(start: int) -> bool:
            return count_tokens(self.prompt(start)) <= limit

        return starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]

    def save(self, path: Path) -> None:
        """Write all the messages as an OpenAI chat request, in a file that only its owner reads."""
        body = {"messages": self.prompt(0)}
        text = json.dumps(body, ensure_ascii=False, indent=2, default=_as_content_part)
        with atomic_write(path, 0o600) as file:
            file.write(text.encode(errors="backslashreplace") + b"\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote, or one with only a list of messages."""
        text = read_text(path)
        try:
            body = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise PromptError(f"Cannot load {path}: it is not JSON ({error}).") from None
        match body.get("messages") if isinstance(body, dict) else body:
            case [*messages] if not all(isinstance(m, dict) and "role" in m for m in messages):
                raise PromptError(f"Cannot load {path}: each message needs a role.")
            case [{"role": "system" | "developer", "content": system}, *messages]:
                return cls(system, messages)
            case [*messages]:
                return cls("", messages)
        raise PromptError(f'Cannot load {path}: it has no list of "messages".')


def user_message(text: str, media: list[MediaItem]) -> Message:
    parts = [*media, {"type": "text", "text": text}]
    return {"role": "user", "content": parts if media else text}


def _as_content_part(item: MediaItem) -> dict[str, Any]:
    data, name = base64.b64encode(item.data).decode(), (detect_format(item.data) or "").lower()
    if item.kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": data, "format": name}}
    return {"type": "image_url", "image_url": {"url": f"data:image/{name};base64,{data}"}}
