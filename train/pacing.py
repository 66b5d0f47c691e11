"""What every training loop has: its length, its learning rates over time, and when it validates."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from deixis.data.schedule import Schedule
from deixis.model.config import Settings


class LoopRecipe(Settings):
    samples: PositiveInt | None = None  # its length; if unset, `epochs` decides
    epochs: PositiveFloat = 1
    batch: PositiveInt = 32  # samples in a step, over all ranks
    warmup: float = Field(default=0.03, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0
    clip: NonNegativeFloat = 1
    validations: NonNegativeInt = 4  # evenly spaced, the last at the end
    keep: Literal["last", "best"] = "last"

    @model_validator(mode="after")
    def _can_choose(self) -> Self:
        if self.keep == "best" and not self.validations:
            raise ValueError("keep=best needs at least one validation")
        return self


class Plan:
    recipe: LoopRecipe
    schedule: Schedule
    rates: Mapping[Any, float]  # the parts that train

    def rate_factor(self, step: int) -> float:
        """Linear warm-up, then cosine decay."""
        warmup = math.ceil(self.recipe.warmup * self.schedule.steps)
        if step < warmup:
            return (step + 1) / warmup
        return 0.5 + 0.5 * math.cos(math.pi * (step - warmup) / (self.schedule.steps - warmup))

    def validates_after(self, steps_done: int) -> bool:
        count, steps = self.recipe.validations, self.schedule.steps
        return steps_done * count // steps > (steps_done - 1) * count // steps
