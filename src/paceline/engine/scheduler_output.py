"""The batch that one step gives the target model, and each request's result from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.engine.request import Request
from paceline.native.arrays import Logits
from paceline.native.batch import Span
from paceline.speculative.chain import DraftChain, DraftToken


class SchedulerOutput:
    """One step's batch: each request's scheduled tokens, followed by its draft if it has one."""

    def __init__(
        self, num_scheduled_tokens: dict[Request, int], chains: dict[Request, DraftChain]
    ) -> None:
        self.num_scheduled_tokens = num_scheduled_tokens
        self.chains = chains
        """The draft of each request that is decoding. It may be empty."""
        self.spans = [
            _build_span(request, count, chains.get(request))
            for request, count in num_scheduled_tokens.items()
        ]
        self.request_by_sequence = {request.sequence: request for request in num_scheduled_tokens}
        self.forward_started_at = 0.0
        self.num_generated_tokens = 0


@dataclass(slots=True)
class ForwardResult:
    """One request's logits from a forward pass. Its slot still holds all its draft tokens."""

    request: Request
    span: Span
    chain: DraftChain | None
    draft: Sequence[DraftToken]
    logits: Logits
    """The span's logits, of shape [span.outputs, vocabulary], valid until the next forward pass.

    There are no rows in the middle of a prefill.
    """
    num_previous_tokens: int
    """How many tokens the request had before this step."""
    end: int
    """The number of tokens in the request's slot, including the span."""
    requests_in_pass: int


def _build_span(request: Request, num_tokens: int, chain: DraftChain | None) -> Span:
    """Build a request's span of the batch: its tokens, their position, and how many need logits."""
    first = request.num_computed_tokens
    if chain:
        num_draft_tokens = len(chain.draft_tokens)
        tokens = request.as_cached(chain.tokens)[first:]
        return Span(request.sequence, request.position(first), tokens, 1 + num_draft_tokens)
    if request.needs_prompt_logprobs:
        outputs = num_tokens
    else:
        samples = num_tokens == request.num_pending_tokens and request.remaining > 0
        outputs = 1 if samples else 0
    tokens = request.context_tokens[first : first + num_tokens]
    if not (media := request.next_media):
        return Span(request.sequence, request.position(first), tokens, outputs)
    start, offset = request.position(media.start), first - media.start
    rows = media.chunk.part(start, slice(offset, offset + num_tokens))
    return Span(request.sequence, start, tokens, outputs, rows)
