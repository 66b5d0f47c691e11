"""Qwen2.5-VL and Qwen3-VL as a backbone. They take any size of image; here it is one square of a fixed side."""

import copy
import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from deixis.model.branches import Layout
from deixis.model.devices import like_weights
from deixis.model.errors import DeixisError
from deixis.model.markup import BINS
from deixis.model.nets.backbone import Backbone, Tower
from deixis.model.nets.second_encoder import SquareInput

QWEN_FAMILIES = ("qwen2_5_vl", "qwen3_vl")
_DEFAULT_GRID = 32


def qwen_side(vision_config: Any, side: int | None) -> int:
    token = vision_config.patch_size * vision_config.spatial_merge_size
    if side and side % token:
        raise DeixisError(f"model.image_side is a multiple of {token} for this backbone, not {side}")
    return side or _DEFAULT_GRID * vision_config.patch_size


def qwen_backbone(model: Any, processor: Any, side: int | None) -> Backbone:
    visual, images = model.model.visual, processor.image_processor
    side = qwen_side(visual.config, side)
    prepare = SquareInput(side, "stretch", list(images.image_mean), list(images.image_std), Image.Resampling.BICUBIC)
    tower = QwenTower(visual, prepare)
    mergers = [visual.merger, *getattr(visual, "deepstack_merger_list", [])]
    return Backbone(
        model,
        processor,
        tower,
        QwenProjector(mergers, tower.merge),
        model.model.language_model,
        processor.image_token,
        (tower.grid // tower.merge) ** 2,
        multi_axis=True,
        # Qwen2.5-VL was taught pixels of its input, and Qwen3-VL thousandths.
        bins=side if model.config.model_type == "qwen2_5_vl" else BINS,
    )


class _Unmerged(nn.Module):
    """In a merger's place, it hands on the patches that one token is to be made of."""

    def __init__(self, patches: int) -> None:
        super().__init__()
        self.patches = patches

    def forward(self, states: Tensor) -> Tensor:
        return states.unflatten(0, (-1, self.patches)).flatten(1)


class QwenTower(Tower):
    """The vision model without its mergers. Qwen3-VL's three inner levels follow the last one along the width."""

    def __init__(self, visual: Any, prepare: SquareInput) -> None:
        merge, inner = visual.config.spatial_merge_size, len(getattr(visual, "deepstack_merger_list", []))
        # A second shell over the same blocks, since the whole model must keep its mergers to be saved.
        shell = copy.copy(visual)
        shell._modules = dict(visual._modules)
        shell.merger = _Unmerged(merge**2)
        shell.deepstack_merger_list = nn.ModuleList([shell.merger] * inner)
        super().__init__(shell, prepare)
        self.merge, self.levels = merge, 1 + inner
        self.width *= self.levels

    def stock_inputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Patches [images * grid * grid, values], a token's together and each as a still video; and their grids."""
        config, tokens = self.model.config, self.grid // self.merge
        axis = tokens, self.merge, config.patch_size
        patches = pixels.reshape(len(pixels), 3, 1, *axis, *axis).permute(0, 3, 6, 4, 7, 1, 2, 5, 8).flatten(0, 4)
        grids = torch.tensor([[1, self.grid, self.grid]] * len(pixels), device=pixels.device)
        return patches.expand(-1, -1, config.temporal_patch_size, -1, -1).flatten(1), grids

    def forward(self, pixels: Tensor) -> Tensor:
        output, tokens = self.model(*self.stock_inputs(like_weights(pixels, self))), self.grid // self.merge
        levels = [output.pooler_output, *getattr(output, "deepstack_features", [])]
        joined = torch.cat(
            [level.view(len(pixels), tokens, tokens, self.merge, self.merge, -1) for level in levels], -1
        )
        return joined.transpose(2, 3).flatten(1, 4)


class QwenProjector(nn.Module):
    """The mergers. The first makes the image's tokens; the decoder adds the others' outputs after its first blocks."""

    def __init__(self, mergers: list[nn.Module], merge: int) -> None:
        super().__init__()
        self.mergers, self.merge = nn.ModuleList(mergers), merge

    def forward(self, features: Tensor) -> Tensor:
        tokens = math.isqrt(features.shape[1]) // self.merge
        grouped = features.unflatten(1, (tokens, self.merge, tokens, self.merge)).transpose(2, 3).flatten(0, 4)
        levels = grouped.chunk(len(self.mergers), 1)
        merged = [merger(level.contiguous()) for merger, level in zip(self.mergers, levels, strict=True)]
        return torch.cat(merged, 1).unflatten(0, (len(features), -1))


def multi_axis_positions(layout: Layout, image_start: int, image_tokens: int) -> Tensor:
    """[3, 1, tokens]: time, row and column. An image takes up as many positions as it has tokens on a side."""
    side, pictured, offset = math.isqrt(image_tokens), layout.pictured.bool(), layout.position - image_start
    in_text = layout.position - (pictured & (offset >= image_tokens)) * (image_tokens - side)
    in_image = image_start + torch.stack([torch.zeros_like(offset), offset // side, offset % side])
    return torch.where(pictured & (offset >= 0) & (offset < image_tokens), in_image, in_text)[:, None]
