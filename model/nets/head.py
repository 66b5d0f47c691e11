"""The grounding head: every cell of the dense features gives a phrase a score and a box."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, nms

from deixis.model.config import HeadSettings
from deixis.model.frames import cell_centres

PRIOR_LOGIT = -4.0  # nearly every cell is background
_DUPLICATE_IOU = 0.5


@dataclass
class Proposals:
    logits: Tensor  # [phrases, cells], fp32
    boxes: Tensor  # [phrases, cells, 4], fp32 x1, y1, x2, y2 in the unit frame
    prompts: Tensor | None  # [phrases, SAM's width], a further prompt for its decoder

    def select(self, phrase: int, threshold: float) -> tuple[Tensor, Tensor]:
        """Boxes [instances, 4] and scores [instances] of one phrase, best first and without duplicates."""
        scores, boxes = self.logits[phrase].sigmoid(), self.boxes[phrase].clamp(0, 1)
        likely = (scores >= threshold) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        kept = nms(boxes[likely], scores[likely], _DUPLICATE_IOU)
        return boxes[likely][kept], scores[likely][kept]


class LineMixer(nn.Module):
    """A linear map along the middle axis of [n, grid, c]. `nn.Linear` would need two slow transposes."""

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(grid, grid) * 0.5 / grid**0.5)

    def forward(self, lines: Tensor) -> Tensor:
        return torch.bmm(self.weight.expand(len(lines), -1, -1), lines)


class MixingBlock(nn.Module):
    """Residual mixing over [n, grid, grid, width]: along the row, the column and the neighbourhood of each cell.

    Whole rows and columns let a cell find the edges of a large object within a block or two.
    """

    def __init__(self, width: int, grid: int) -> None:
        super().__init__()
        self.space_norm, self.channel_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.nearby = nn.Conv2d(width, width, 3, padding=1)
        self.across, self.down = LineMixer(grid), LineMixer(grid)
        self.channels = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, maps: Tensor) -> Tensor:
        normed = self.space_norm(maps)
        nearby = self.nearby(normed.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        lines = self.across(normed.flatten(0, 1)).view_as(maps) + self.down(normed.flatten(2)).view_as(maps)
        return maps + self.channels(self.channel_norm(maps + nearby + lines))


class GroundingHead(nn.Module):
    def __init__(self, dense_width: int, grid: int, language_width: int, sam_width: int, settings: HeadSettings):
        super().__init__()
        width = settings.width
        self.narrow, self.place = nn.Linear(dense_width, width), nn.Linear(2, width)
        self.image_blocks = nn.Sequential(*(MixingBlock(width, grid) for _ in range(settings.image_blocks)))
        self.image_norm = nn.LayerNorm(width)
        self.read_state, self.read_words = nn.Linear(language_width, 2 * width), nn.Linear(language_width, 2 * width)
        self.query = nn.Sequential(nn.GELU(), nn.Linear(2 * width, 3 * width))
        self.spread = nn.Linear(1, width)
        self.phrase_blocks = nn.Sequential(*(MixingBlock(width, grid) for _ in range(settings.phrase_blocks)))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 5))
        self.prompt = nn.Linear(language_width, sam_width) if settings.seg_prompt else None
        for layer in filter(None, (self.predict[1], self.prompt)):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, dense: Tensor, images: Tensor, states: Tensor, words: Tensor) -> Proposals:
        """`dense` is [images, grid, grid, channels]. For each phrase, `images` is the index of its image, `states`
        the language model's state at its <seg>, and `words` the mean embedding of its tokens."""
        cells = cell_centres(dense[..., 0])
        maps = self.image_blocks(self.narrow(dense) + self.place((2 * cells - 1).to(dense.dtype)))
        maps = self.image_norm(maps).index_select(0, images)

        states, words = (F.layer_norm(vectors, vectors.shape[-1:]) for vectors in (states, words))
        key, gain, shift = self.query(self.read_state(states) + self.read_words(words))[:, None, None].chunk(3, -1)
        match = (maps * key).sum(-1, keepdim=True) / key.shape[-1] ** 0.5
        raw = self.predict(self.phrase_blocks(maps * (1 + gain) + shift + self.spread(match))).flatten(1, 2).float()

        cells = cells.flatten(0, 1)
        centre_and_size = torch.cat([cells + 0.1 * raw[..., 1:3], (raw[..., 3:] - 1.5).sigmoid()], -1)
        logits = raw[..., 0] + match.flatten(1).float() + PRIOR_LOGIT
        prompts = self.prompt(states) if self.prompt else None
        return Proposals(logits, box_convert(centre_and_size, "cxcywh", "xyxy"), prompts)
