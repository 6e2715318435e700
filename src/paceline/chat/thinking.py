"""How each family of models marks its thinking."""

from typing import NamedTuple

from paceline.chat.scanner import escape


class Thinking(NamedTuple):
    """The markers around a thought. `answer`, `noise` and `later_openings` are in the notation of
    `scanner.loosely`, and the others are exact texts."""

    opening: str
    closing: str
    answer: str = ""
    """What the answer begins with, where a reply is a series of messages as in Harmony."""
    noise: tuple[str, ...] = ()
    """Other markers that are no part of the answer. One that begins another must come after it."""
    later_openings: tuple[str, ...] = ()
    """What opens a thought anywhere in a reply, and not only at its start."""
    low_effort_tags: tuple[str, ...] = ()
    """The names of tags that a prompt opens instead, at lower levels of reasoning effort."""
    other_closings: tuple[str, ...] = ()
    """What its models sometimes write in place of `closing`."""

    @property
    def has_channels(self) -> bool:
        return bool(self.answer)

    @property
    def closings(self) -> tuple[str, ...]:
        return (self.closing, *self.other_closings)

    @property
    def closing_pattern(self) -> str:
        return f"(?:{'|'.join(map(escape, self.closings))})"

    @property
    def markers(self) -> tuple[str, ...]:
        tags = (f"<{tag}></{tag}>" for tag in self.low_effort_tags)
        return (self.opening, self.closing, self.answer, *self.noise, *self.later_openings, *tags)

    def after(self, prompt: str) -> "Thinking":
        """The markers of the reply to this prompt, which may have opened a tag for low effort."""
        for tag in self.low_effort_tags:
            if prompt.rstrip().endswith(f"<{tag}>"):
                return Thinking(f"<{tag}>", f"</{tag}>", other_closings=self.closings)
        return self


def _channels(opening: str, closing: str, answer: str, *noise: str) -> Thinking:
    return Thinking(opening, closing, answer, (closing, *noise), later_openings=(opening,))


# Without a space, "json" would be read as the end of a tool's name.
HARMONY_BODY = "« <|constrain|> {id}»«␣{id}»<|message|>"

_HARMONY = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer=f"<|channel|>final{HARMONY_BODY}",
    noise=(
        "<|end|><|start|>assistant",
        "<|end|>",
        "<|channel|>commentary<|message|>",
        # gpt-oss-20b sometimes writes one of these before the channel that it means.
        "<|channel|>commentary to=assistant",
        "<|channel|>commentary",
    ),
    later_openings=(
        "<|channel|>analysis<|message|>",
        # A message to a tool that was not offered, such as its built-in browser.
        f"<|channel|>{{id}} to={{id}}{HARMONY_BODY}",
        f" to={{id}}<|channel|>{{id}}{HARMONY_BODY}",
    ),
)

# By a text that gives the template away.
THINKING = {
    "<|channel|>analysis": _HARMONY,
    "<|channel>thought": Thinking(
        "<|channel>thought",
        "<channel|>",
        noise=("<channel|>", "<|channel>"),
        later_openings=("<|channel>thought",),
    ),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
    "<|START_THINKING|>": Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        noise=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    "<|open|>think<|sep|>": Thinking(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer="<|open|>response<|sep|>",
        noise=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "<|content_thinking|>": _channels(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        "<|content_text|>",
        "<|end_message|>",
    ),
    "to=self<|message|>": _channels(
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        " «to=user»<|message|>",
        " to=commentary<|message|>",
    ),
    "assistant<|think|>": _channels(
        "<|think|>", "<|end|><|begin|>assistant", "<|content|>", "<|end|>"
    ),
    "<ifm|think>": Thinking(
        "<ifm|think>", "</ifm|think>", low_effort_tags=("ifm|think_fast", "ifm|think_faster")
    ),
    **{
        f"</{tag}>": Thinking(f"<{tag}>", f"</{tag}>")
        for tag in ("seed:think", "mm:think", "think:opensource", "think")
    },
}
