"""Chooses where a recurrent or sliding-window model takes checkpoints."""

from paceline.kv_cache.conversation import CacheQuery, Slot
from paceline.native.arrays import Tokens
from paceline.native.token_ids import last_text_boundary
from paceline.options import LoadOptions

# A raw prompt gets checkpoints this many tokens before its end. Each distance is 8 times the one
# before, so a change costs at most 8 times the tokens that follow it, for only four copies.
_DISTANCES_FROM_END = (8, 64, 512, 4096)
_MIN_LENGTH = 32  # Fewer tokens are prefilled again in about the time of a checkpoint (judgement).
# The closest spacing of the checkpoints for KV shifting. Shorter chunks would slow prefill down.
_MIN_INTERVAL = 256


def shifting_interval(length: int, options: LoadOptions) -> int:
    """The spacing of the checkpoints that let KV shifting follow an edit at any place.

    Half of the checkpoints are left for the other uses.
    """
    return max(_MIN_INTERVAL, 2 * length // options.ctx_checkpoints)


def plan_checkpoints(
    slot: Slot, prompt: Tokens, query: CacheQuery, options: LoadOptions
) -> list[int]:
    """Return the rising lengths at which the prefill of `prompt` in `slot` takes a checkpoint.

    Each candidate has a least distance from the checkpoint before it. Three message boundaries need
    none. The first ends the system prompt, which other conversations share. The last two enclose
    the last message, which is the likeliest to be edited, and after which chat templates rewrite
    replies.
    """
    # A request that resumes after a context shift is shorter than its prompt was.
    boundaries = [each for each in query.boundaries if each < len(prompt)]
    candidates = [(each, options.checkpoint_min_step) for each in boundaries]
    candidates += [(each, 1) for each in [*boundaries[:1], *boundaries[-2:]]]
    if not query.is_chat:
        # Editors and text-completion clients change the last tokens, and have no messages.
        for distance in _DISTANCES_FROM_END:
            if (length := max(len(prompt) - distance, len(slot.tokens))) >= _MIN_LENGTH:
                candidates.append((length, distance // 2))
    if query.min_shift_tokens:
        interval = shifting_interval(len(prompt), options)
        candidates += [(each, interval // 2) for each in range(interval, len(prompt), interval)]

    chosen, latest = [], slot.last_checkpoint
    for candidate, min_distance in sorted(candidates):
        length = last_text_boundary(prompt, min(candidate, len(prompt) - 1))
        if length >= len(slot.tokens) and length - latest >= max(1, min_distance):
            chosen.append(latest := length)
    return chosen
