"""The public result types: replies, streamed chunks, and their statistics."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, TypeAlias

from pydantic import TypeAdapter, ValidationError

from paceline.errors import ParseError
from paceline.options.python_types import Parsed
from paceline.sampling.logprobs import TokenLogprob

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]
StopReason: TypeAlias = Literal["eos", "word", "limit", "time", "context", "cancelled"]


@dataclass(frozen=True)
class Acceptance:
    """How many draft tokens were offered to the target model, and how many it accepted."""

    offered: int
    accepted: int

    @property
    def rate(self) -> float:
        return self.accepted / self.offered if self.offered else 0.0


@dataclass(frozen=True, kw_only=True)
class Counts:
    """Token counts and draft acceptance, for one request or for all requests to a model."""

    prompt_tokens: int = 0
    """The prompt's tokens. If a prefill was cancelled, only the computed ones count."""
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache, and needed no prefill."""
    moved_tokens: int = 0
    """Cached tokens that were reused at a new position by KV shifting (`n_cache_reuse`)."""
    dropped_tokens: int = 0
    """Tokens that context shifts dropped from a full context."""
    generated_tokens: int = 0
    decode_steps: int = 0
    """Forward passes of the target model that generated tokens."""
    acceptance_by_position: tuple[Acceptance, ...] = ()
    """The acceptance of the first token of each draft, of the second, and so on."""
    acceptance_by_drafter: Mapping[str, Acceptance] = field(default_factory=dict)
    """The acceptance of each drafter's tokens. A token that several proposed counts for each."""

    @property
    def drafts(self) -> int:
        """The number of decode steps that verified at least one draft token."""
        return self.acceptance_by_position[0].offered if self.acceptance_by_position else 0

    @property
    def draft_tokens(self) -> int:
        return sum(position.offered for position in self.acceptance_by_position)

    @property
    def draft_accepted_tokens(self) -> int:
        return sum(position.accepted for position in self.acceptance_by_position)

    @property
    def acceptance_rate(self) -> float:
        return Acceptance(self.draft_tokens, self.draft_accepted_tokens).rate

    @property
    def tokens_per_step(self) -> float:
        return self.generated_tokens / self.decode_steps if self.decode_steps else 0.0


@dataclass(frozen=True, kw_only=True)
class Timing(Counts):
    """A request's token counts so far, and the time that its prefill and decoding took."""

    prompt_seconds: float
    """The time from getting a slot to the first generated token."""
    decode_seconds: float
    """The time from the first generated token to the last."""
    slot: int | None = None
    """The slot that the request last ran in, or None if it never got one."""

    @property
    def prompt_tokens_per_second(self) -> float:
        return _ratio(self.prompt_tokens - self.cached_tokens, self.prompt_seconds)

    @property
    def tokens_per_second(self) -> float:
        """The decode speed. The first token comes from the prefill, and does not count."""
        return _ratio(self.generated_tokens - 1, self.decode_seconds)

    @property
    def timings(self) -> dict[str, Any]:
        """The token counts and times, in the form of llama-server's `timings` object."""
        drafting = {"draft_n": self.draft_tokens, "draft_n_accepted": self.draft_accepted_tokens}
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": self.prompt_tokens - self.cached_tokens,
            "prompt_ms": self.prompt_seconds * 1000,
            "prompt_per_token_ms": _ratio(1000, self.prompt_tokens_per_second),
            "prompt_per_second": self.prompt_tokens_per_second,
            "predicted_n": self.generated_tokens,
            "predicted_ms": self.decode_seconds * 1000,
            "predicted_per_token_ms": _ratio(1000, self.tokens_per_second),
            "predicted_per_second": self.tokens_per_second,
            "decode_steps": self.decode_steps,
            **(drafting if self.draft_tokens else {}),
        }

    def __str__(self) -> str:
        cached = f" ({self.cached_tokens} cached)" if self.cached_tokens else ""
        drafts = (
            f"accepted {self.draft_accepted_tokens} of {self.draft_tokens} drafted "
            f"({self.acceptance_rate:.0%}), {self.tokens_per_step:.2f} tokens a step"
            if self.draft_tokens
            else "nothing drafted"
        )
        return (
            f"prompt {self.prompt_tokens} tokens{cached} at {self.prompt_tokens_per_second:.1f} "
            f"tokens/s; reply {self.generated_tokens} at {self.tokens_per_second:.1f} tokens/s; "
            f"{drafts}"
        )


@dataclass(frozen=True, kw_only=True)
class Stats(Timing):
    """A finished reply's token counts and times, why it stopped, and whether it is exact."""

    average_concurrency: float
    """The mean number of requests in the reply's decode batches, its own included."""
    stop_reason: StopReason
    stopping_word: str | None
    device: Literal["cpu", "gpu"]
    inexact_reason: str | None

    @property
    def exact(self) -> bool:
        """Whether the reply is sure to be the same with or without drafts, batching and caching."""
        return self.inexact_reason is None


def _ratio(amount: float, unit: float) -> float:
    return amount / unit if unit else 0.0


@dataclass(frozen=True, kw_only=True)
class Metrics(Counts):
    """A model's usage statistics since it was loaded. Token counts cover only ended requests."""

    passes: int = 0
    """Forward passes of the target model."""
    requests_in_passes: int = 0
    """The number of requests in each forward pass, summed over all passes."""
    requests_running: int
    requests_waiting: int
    drafter_failures: Mapping[str, int] = field(default_factory=dict)
    """How many errors each drafter has raised."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call to a tool, which the model wrote in its reply."""

    index: int
    """The position of this tool call among those of its reply, from 0."""
    id: str
    name: str
    arguments: str
    """The arguments as JSON, incomplete if the reply was cut off. In a `Chunk`, the next piece."""


@dataclass(frozen=True, kw_only=True)
class Reply(Generic[Parsed]):
    """The complete result of one generation request."""

    text: str
    reasoning: str | None = None
    """The model's reasoning, or None if there is none or it was left in `text`."""
    tool_calls: tuple[ToolCall, ...] = ()
    token_ids: list[int]
    """Every generated token, including the one that ended the reply."""
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob] | None = None
    """The logprob of each prompt token after the first, if the request asked for them."""
    unenforced: tuple[str, ...] = ()
    """The parts of the request's schema or tools that the grammar could not enforce."""
    finish_reason: FinishReason
    seed: int
    """The seed that was used. Pass it as `seed` to get this reply again."""
    stats: Stats
    schema_type: InitVar[type[Parsed] | None] = None

    def __post_init__(self, schema_type: type[Parsed] | None) -> None:
        # The schema's type is no field, so that `asdict` of a reply can be written as JSON.
        vars(self)["schema_type"] = schema_type

    @cached_property
    def parsed(self) -> Parsed:
        """The text as an instance of the schema's type, or else as plain JSON values.

        Raises `ParseError` if the reply was cut off, or if the type's validators refuse it.
        """
        if self.tool_calls:
            raise ParseError("The reply has tool calls, and no JSON to parse.")
        if self.finish_reason != "stop":
            # A number that is cut short would still be valid JSON.
            raise ParseError(f"The reply is incomplete: its finish_reason is {self.finish_reason}.")
        wanted: Any = vars(self)["schema_type"] or Any
        try:
            return TypeAdapter[Parsed](wanted).validate_json(self.text)
        except ValidationError as error:
            raise ParseError(f"The reply cannot be parsed: {error}") from error

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI assistant message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, kw_only=True)
class Canvas:
    """A diffusion model's partly masked reply, after `step` of its `steps` unmasking steps."""

    step: int
    steps: int
    pieces: tuple[str | None, ...]
    """The text of each token, or None where it is still masked."""

    def __str__(self) -> str:
        return "".join("_" if piece is None else piece for piece in self.pieces)


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One piece of a streamed reply.

    It has at most one of `text`, `reasoning` and `tool_call`, and never splits a character.
    """

    text: str
    reasoning: str = ""
    tool_call: ToolCall | None = None
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    drafters: list[tuple[str, ...]] = field(default_factory=list)
    """For each token, the drafters that proposed it. Empty if it was not an accepted draft."""
    prompt_logprobs: list[TokenLogprob] | None = None
    """The prompt's logprobs, on the first chunk after the prefill, if they were asked for."""
    timing: Timing | None = None
    canvas: Canvas | None = None
    """A diffusion model's partly masked reply, sent in a chunk of its own after each step.

    It is sent only if the option `diffusion_visual` is on.
    """
    reply: Reply | None = None
    """The whole reply, on the last chunk."""

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.reply.finish_reason if self.reply else None
