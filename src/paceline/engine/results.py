"""What a request gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from paceline.sampling.logprobs import TokenLogprob

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]
StopReason: TypeAlias = Literal["eos", "word", "limit", "time", "context", "cancelled"]


@dataclass(frozen=True)
class Acceptance:
    offered: int
    accepted: int

    @property
    def rate(self) -> float:
        return self.accepted / self.offered if self.offered else 0.0


@dataclass(frozen=True, kw_only=True)
class Counts:
    """Work done, for one request or for all of a model's."""

    prompt_tokens: int = 0
    """Of a request that was cancelled early, only those that had been read."""
    cached_tokens: int = 0
    """Prompt tokens that did not have to be computed."""
    moved_tokens: int = 0
    """Those of the cached ones whose cells came from other positions."""
    dropped_tokens: int = 0
    """Tokens that a full context had to leave out."""
    generated_tokens: int = 0
    decode_steps: int = 0
    """Passes of the target that produced tokens."""
    acceptance_by_position: tuple[Acceptance, ...] = ()
    acceptance_by_drafter: Mapping[str, Acceptance] = field(default_factory=dict)
    """A guess that several drafters agreed on counts for each."""

    @property
    def drafts(self) -> int:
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
    """A request's work so far, and the time that it took."""

    prompt_seconds: float
    """From getting a slot to the first token."""
    decode_seconds: float
    """From the first token to the last."""
    slot: int | None = None
    """None if it never got one."""

    @property
    def prompt_tokens_per_second(self) -> float:
        return _ratio(self.prompt_tokens - self.cached_tokens, self.prompt_seconds)

    @property
    def tokens_per_second(self) -> float:
        """The first token comes from reading the prompt, and is left out."""
        return _ratio(self.generated_tokens - 1, self.decode_seconds)

    @property
    def timings(self) -> dict[str, Any]:
        """The same figures under llama-server's names."""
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
    """How one reply came about."""

    average_concurrency: float
    """Requests in the passes that produced its tokens, itself included."""
    stop_reason: StopReason
    stopping_word: str | None
    device: Literal["cpu", "gpu"]
    inexact_reason: str | None

    @property
    def exact(self) -> bool:
        """Whether drafts, batching and caching are guaranteed to have changed nothing."""
        return self.inexact_reason is None


def _ratio(amount: float, unit: float) -> float:
    return amount / unit if unit else 0.0


@dataclass(frozen=True, kw_only=True)
class Metrics(Counts):
    """A model's work since it was loaded, over the requests that have ended."""

    passes: int = 0
    requests_in_passes: int = 0
    requests_running: int
    requests_waiting: int
    drafter_failures: Mapping[str, int] = field(default_factory=dict)
    """How many errors each drafter has raised."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    index: int
    """Among the calls of its reply."""
    id: str
    name: str
    arguments: str
    """A JSON object, unless the reply was cut short. In a chunk, the next piece of it."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    reasoning: str | None = None
    """Thinking that was split off from the text. None where it was left in place."""
    tool_calls: tuple[ToolCall, ...] = ()
    token_ids: list[int]
    """Every generated token, including the one that ended the reply."""
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob] | None = None
    """If they were asked for, one for each token of the prompt after the first."""
    unenforced: tuple[str, ...] = ()
    """What its schema or its tools ask for that the grammar could not enforce."""
    finish_reason: FinishReason
    seed: int
    """Pass it back as `seed` to get this reply again."""
    stats: Stats

    @property
    def message(self) -> dict[str, Any]:
        """The reply in OpenAI's form, to append to its conversation."""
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
    """A diffusion model's reply, after `step` of its `steps`."""

    step: int
    steps: int
    pieces: tuple[str | None, ...]
    """The text of each token, or None where it is still masked."""

    def __str__(self) -> str:
        return "".join("_" if piece is None else piece for piece in self.pieces)


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What one step added, or a part of that: at most one of `text`, `reasoning` and `tool_call`.
    Each is whole characters."""

    text: str
    reasoning: str = ""
    tool_call: ToolCall | None = None
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    drafters: list[tuple[str, ...]] = field(default_factory=list)
    """For each token, those that guessed it."""
    prompt_logprobs: list[TokenLogprob] | None = None
    """As in the reply, on the first chunk that follows the prompt."""
    timing: Timing | None = None
    canvas: Canvas | None = None
    """With `diffusion_visual`, on a chunk of its own after each step."""
    reply: Reply | None = None
    """The whole reply, on the last chunk."""

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.reply.finish_reason if self.reply else None
