"""Masks of everything in an image, parts and wholes, from a grid of clicks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.frames import cell_centres
from deixis.model.image import Size
from deixis.model.nets.sam import Sam, prompts_at_once
from deixis.model.nets.sampler import farthest_points

_AREA = 0.002, 0.7  # shares of the image: below is a speck, and above is the whole scene
_DUPLICATE_IOU = 0.75
_SURE_QUALITY, _SURE_LOGIT = 0.7, 1.0  # of a mask, and of a place in it, for no further click to go there


@torch.no_grad()
def automatic_masks(sam: Sam, features: Tensor, size: Size, clicks_per_side: int, min_quality: float) -> Tensor:
    """Logits [masks, h, w] over the image, best first. `min_quality` bounds SAM's own estimate of their IoU."""
    logits, quality = _click_around(sam, features, size, clicks_per_side)
    coarse = (F.adaptive_avg_pool2d(logits, 96) > 0).flatten(1).float()
    areas, shared = coarse.sum(1), coarse @ coarse.T
    overlaps = shared / (areas + areas[:, None] - shared).clamp_min(1)
    usable = (quality >= min_quality) & (coarse.mean(1) >= _AREA[0]) & (coarse.mean(1) <= _AREA[1])
    kept: list[int] = []
    for index in quality.argsort(descending=True, stable=True).tolist():
        if usable[index] and not (overlaps[index, kept] > _DUPLICATE_IOU).any():
            kept.append(index)
    return logits[kept]


def _click_around(sam: Sam, features: Tensor, size: Size, clicks_per_side: int) -> tuple[Tensor, Tensor]:
    """Three masks a click, coarse grid first. A click is skipped where an earlier one found nothing smaller."""
    grid = cell_centres(torch.empty(clicks_per_side, clicks_per_side)).view(-1, 2)
    clicks, results = grid[farthest_points(grid[None].numpy(), len(grid))[0]], []
    while len(clicks):
        some, clicks = clicks.tensor_split([prompts_at_once(features.device)])
        logits, quality = (one.cpu() for one in sam.segment(features, size, some[:, None], several=True))
        results.append((logits.flatten(0, 1), quality.flatten()))
        smallest = torch.arange(len(some)), (logits > 0).sum((2, 3)).argmin(1)
        columns, rows = (clicks * logits.shape[-1]).long().T
        explained = (logits[smallest][:, rows, columns] > _SURE_LOGIT) & (quality[smallest][:, None] > _SURE_QUALITY)
        clicks = clicks[~explained.any(0)]
    all_logits, qualities = zip(*results, strict=True)
    return torch.cat(all_logits), torch.cat(qualities)
