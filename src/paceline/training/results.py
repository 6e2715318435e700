"""What a run reports, as it goes and at its end."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

Ending: TypeAlias = Literal["finished", "paused", "cancelled"]


@dataclass(frozen=True)
class FinetuneProgress:
    """A step that has just been taken. A loss is in nats per token."""

    step: int
    steps: int
    epoch: int
    """Counts from 1, as steps do."""
    epochs: int
    loss: float
    learning_rate: float
    eval_loss: float | None
    """The latest, if there is anything to evaluate on."""


@dataclass(frozen=True)
class FinetuneResult:
    """The figures cover the whole run, however often it was resumed."""

    status: Ending
    adapter: Path | None
    """The GGUF file of a finished run."""
    checkpoint: Path | None
    """What an unfinished run would be resumed from."""
    step: int
    steps: int
    resumed_at: int | None
    """The step of the checkpoint that this part began with."""
    train_losses: tuple[float, ...]
    """The mean of each epoch that has begun."""
    eval_losses: tuple[float, ...]
    """Before training, and after each epoch."""
    train_examples: int
    eval_examples: int
    trained_tokens: int
    """Those that had a loss, counted again in each epoch."""
    trainable_parameters: int
    seconds: float
    """Spent on steps and evaluations."""
