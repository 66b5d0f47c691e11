"""Show, Attend and Tell: an LSTM that looks at a CNN's feature map before each word.

Captions of one image lie along a second axis and share its map. In a search, its beams do.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from deixis.model import hub
from deixis.model.companions import CaptionerConfig
from deixis.model.devices import cast_weights, like_weights
from deixis.model.errors import DeixisError
from deixis.model.nets.second_encoder import SquareInput

EDGE, UNKNOWN, FIRST_WORD = range(3)  # a caption both starts and ends with EDGE


class Memory(NamedTuple):
    values: Tensor  # [images, cells, width]
    keys: Tensor | None  # [images, cells, attention width]


class Glance(NamedTuple):
    """One step. Each is [images, captions, ...]."""

    hidden: Tensor
    cell: Tensor
    context: Tensor
    log_weights: Tensor  # over the cells, in fp32


class CnnEncoder(nn.Module):
    """Pixels to a timm network's last feature map, [images, grid * grid, width]."""

    def __init__(self, source: str, side: int, dtype: torch.dtype) -> None:
        import timm  # noqa: F401

        super().__init__()
        if hub.load(transformers.AutoConfig, source).model_type != "timm_wrapper":
            raise DeixisError(f"{source}: the captioner's encoder is a timm model")
        wrapper = hub.load_model(transformers.AutoModel, source, dtype)
        self.model, statistics = wrapper.timm_model.to(memory_format=torch.channels_last), wrapper.config.pretrained_cfg
        self.prepare = SquareInput(side, "stretch", list(statistics["mean"]), list(statistics["std"]))
        with torch.no_grad():
            shape = self.model.eval().forward_features(like_weights(torch.zeros(1, 3, side, side), self)).shape
        if len(shape) != 4 or shape[1] != self.model.num_features:
            raise DeixisError(
                f"{source}: the captioner's encoder is a CNN, whose output is channels by rows by columns"
            )
        self.width, self.grid, self.values = shape[1], shape[2], shape.numel()

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = like_weights(pixels, self).contiguous(memory_format=torch.channels_last)
        return self.model.forward_features(pixels).flatten(2).mT


class CaptionDecoder(nn.Module):
    def __init__(self, config: CaptionerConfig, feature_width: int) -> None:
        super().__init__()
        width, vocabulary, self.attention = config.width, FIRST_WORD + len(config.words), config.attention
        self.project, self.start = nn.Linear(feature_width, width), nn.Linear(width, 2 * width)
        self.embed = nn.Embedding(vocabulary, width)
        if self.attention != "none":
            self.key = nn.Linear(width, config.attention_width)
            self.query = nn.Linear(2 * width, config.attention_width, bias=False)
            self.score = nn.Linear(config.attention_width, 1, bias=False)
        self.gate, self.lstm = nn.Linear(width, width), nn.Linear(3 * width, 4 * width)
        self.mix, self.output = nn.Linear(2 * width, width), nn.Linear(width, vocabulary)
        self.output.weight.data.normal_(std=0.05)
        self.embed.weight.data.normal_(std=0.3)

    def remember(self, features: Tensor, dropout: float = 0) -> Memory:
        normal = F.layer_norm(like_weights(features, self), features.shape[-1:])
        # Whole channels are dropped: neighbouring cells would stand in for single values.
        values = self.project(normal * F.dropout(torch.ones_like(normal[:, :1]), dropout))
        return Memory(values, None if self.attention == "none" else self.key(values))

    def begin(self, memory: Memory, captions: int) -> tuple[Tensor, Tensor]:
        """The LSTM's hidden state and cell, from the mean feature."""
        hidden, cell = self.start(memory.values.mean(1, keepdim=True)).tanh().expand(-1, captions, -1).chunk(2, -1)
        return hidden, cell

    def attend(self, memory: Memory, word: Tensor, hidden: Tensor) -> Tensor:
        """The logarithm of each cell's weight. `word` is the embedding of the one before."""
        if memory.keys is None:
            return hidden.new_zeros(*hidden.shape[:2], memory.values.shape[1], dtype=torch.float32).log_softmax(-1)
        query = self.query(torch.cat([hidden, word], -1))
        return self.score((memory.keys[:, None] + query[:, :, None]).tanh())[..., 0].float().log_softmax(-1)

    def advance(
        self, memory: Memory, word: Tensor, hidden: Tensor, cell: Tensor, log_weights: Tensor, places: Tensor | None
    ) -> Glance:
        """With `places` [images, captions], attention is hard: each caption reads that cell alone."""
        weights = log_weights.exp() if places is None else F.one_hot(places, log_weights.shape[-1])
        context = self.gate(hidden).sigmoid() * (weights.to(hidden.dtype) @ memory.values)
        admit, keep, show, new = self.lstm(torch.cat([word, context, hidden], -1)).chunk(4, -1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
        return Glance(show.sigmoid() * cell.tanh(), cell, context, log_weights)

    def predict(self, word: Tensor, hidden: Tensor, context: Tensor, kept: Tensor | float = 1) -> Tensor:
        """Log probabilities of the next word, by the paper's deep output layer. `kept` is a mask of dropout."""
        return self.output(kept * (word + self.mix(torch.cat([hidden, context], -1)))).float().log_softmax(-1)


class CaptionerNetwork(nn.Module):
    PARTS = ("decoder",)

    def __init__(self, config: CaptionerConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.encoder = config, CnnEncoder(config.encoder, config.side, dtype)
        self.decoder = CaptionDecoder(config, self.encoder.width)
        self.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.decoder.output.weight.device

    def parameters_of(self, part: str) -> dict[str, nn.Parameter]:
        return dict(self.get_submodule(part).named_parameters(part))

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """The encoder keeps the number format that it was loaded in."""
        cast_weights(self.decoder, dtype)
        self.to(device)
