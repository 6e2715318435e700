"""Which examples a step takes, and at what rate. Both follow from the step's number alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import xxhash

from paceline.options.training import Recipe
from paceline.training.examples import Example


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, purpose: str) -> list[int]:
    """Sorted by a hash, since a library's generator may change before a run is resumed."""

    def key(index: int) -> int:
        return xxhash.xxh3_64_intdigest(f"{purpose} {index}".encode(), seed)

    return sorted(range(count), key=key)


@dataclass(frozen=True)
class Schedule:
    """Steps count from 0."""

    examples: Sequence[Example]
    recipe: Recipe

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.examples) // self.recipe.batch_size)

    @property
    def steps(self) -> int:
        return self.recipe.epochs * self.steps_per_epoch

    def batch(self, step: int) -> list[Example]:
        (epoch, index), size = divmod(step, self.steps_per_epoch), self.recipe.batch_size
        order = shuffled(len(self.examples), self.recipe.seed, f"epoch {epoch}")
        return [self.examples[each] for each in order[index * size : (index + 1) * size]]

    def learning_rate(self, step: int) -> float:
        recipe = self.recipe
        warmup = math.ceil(recipe.warmup_ratio * self.steps)
        if step < warmup:
            return recipe.learning_rate * (step + 1) / warmup
        end = recipe.decay_epochs * self.steps_per_epoch if recipe.decay_epochs > 0 else self.steps
        done = (step - warmup) / (end - warmup) if step < end else 1
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        lowest = max(recipe.learning_rate_min, 0)
        return lowest + (recipe.learning_rate - lowest) * left[recipe.schedule]
