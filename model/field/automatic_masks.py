"""Masks of everything in an image, parts and wholes, from a grid of clicks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.frames import cell_centres
from deixis.model.image import Size
from deixis.model.nets.sam import Sam

_AREA = 0.002, 0.7  # shares of the image: below is a speck, and above is the whole scene
_DUPLICATE_IOU = 0.75


@torch.no_grad()
def automatic_masks(sam: Sam, features: Tensor, size: Size, clicks_per_side: int, min_quality: float) -> Tensor:
    """Logits [masks, h, w] over the image, best first. `min_quality` bounds SAM's own estimate of their IoU."""
    clicks = cell_centres(torch.empty(clicks_per_side, clicks_per_side)).view(-1, 1, 2)
    logits, quality = sam.segment(features, size, clicks, several=True)
    logits, quality = logits.flatten(0, 1).cpu(), quality.flatten().cpu()
    coarse = (F.adaptive_avg_pool2d(logits, 96) > 0).flatten(1).float()
    areas, shared = coarse.sum(1), coarse @ coarse.T
    overlaps = shared / (areas + areas[:, None] - shared).clamp_min(1)
    usable = (quality >= min_quality) & (coarse.mean(1) >= _AREA[0]) & (coarse.mean(1) <= _AREA[1])
    kept: list[int] = []
    for index in quality.argsort(descending=True, stable=True).tolist():
        if usable[index] and not (overlaps[index, kept] > _DUPLICATE_IOU).any():
            kept.append(index)
    return logits[kept]
