"""The diffusion architectures that libllama has, and how their makers run them."""

from typing import NamedTuple

from paceline.diffusion.schedules import Blocks, Schedule, Timesteps


class Family(NamedTuple):
    schedule: Schedule
    shifts_logits: bool
    """Whether a position's logits come from the one before it, as in the ordinary model that this
    one was trained from. It holds for a file that does not say."""


FAMILIES = {
    "dream": Family(Timesteps(), shifts_logits=True),
    "rnd1": Family(Timesteps(), shifts_logits=True),
    "llada": Family(Blocks(), shifts_logits=False),
    "llada-moe": Family(Blocks(), shifts_logits=False),
}
