"""A transformers vision-language model behind one interface: tower, projector, language model, output layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deixis.model.devices import like_weights
from deixis.model.markup import BINS


class Tower(nn.Module):
    """Pixels [images, 3, side, side] to the features that the projector reads, [images, tokens, width].

    The last `grid * grid` tokens are the patches, row by row. `prepare` makes one image's pixels, and has the `side`
    and `fit` of its square.
    """

    levels = 1  # equal shares of the width, which differ in scale and so are normalised apart

    def __init__(self, model: Any, prepare: Any, layers: list[int] | None = None, skip: int = 0) -> None:
        super().__init__()
        self.model, self.prepare, self.layers, self.skip = model, prepare, layers, skip
        self.grid: int = prepare.side // model.config.patch_size
        self.width: int = model.config.hidden_size * len(layers or [-1])

    @property
    def values(self) -> int:
        """In one image's patches."""
        return self.grid**2 * self.width

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(like_weights(pixels, self), output_hidden_states=bool(self.layers))
        if not self.layers:
            return output.last_hidden_state
        return torch.cat([output.hidden_states[layer][:, self.skip :] for layer in self.layers], -1)


@dataclass(frozen=True)
class Backbone:
    model: Any  # the whole transformers model, which shares the parts below
    processor: Any
    tower: Tower
    projector: nn.Module  # tower features to [images, image_tokens, language width or a multiple of it]
    language: Any  # the decoder, without its output layer
    image_text: str  # the processor's image token, with whatever is wrapped around it
    image_tokens: int
    multi_axis: bool = False  # whether an image token's position is its row and column
    bins: int = BINS  # what the image's width and height count as, when coordinates are written out
