"""A recipe's sections for the recognizer and the captioner. In both, a sample is one visit to an image."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from deixis.model.companions import CaptionerShape, RecognizerShape
from deixis.train.pacing import LoopRecipe


class RecognizerRecipe(LoopRecipe):
    model: RecognizerShape = RecognizerShape()  # its backbone is the recipe's `model.backbone`
    train: dict[Literal["lora", "adapter"], PositiveFloat] = Field(min_length=2)  # each part's peak learning rate
    labels_per_image: PositiveInt = 32  # at most, in one visit
    regions_per_image: NonNegativeInt = 3


class CaptionerRecipe(LoopRecipe):
    dropout: float = Field(default=0.5, ge=0, lt=1)
    coverage: NonNegativeFloat = 0.02  # the doubly stochastic penalty, which is summed over cells
    reinforce: NonNegativeFloat = 1  # for hard attention, as is the next
    entropy: NonNegativeFloat = 0.02
    model: CaptionerShape = CaptionerShape()
    train: dict[Literal["decoder"], PositiveFloat] = Field(min_length=1)
    captions_per_image: PositiveInt = 5  # at most, in one visit
    min_word_count: PositiveInt = 4  # rarer words are unknown
