"""Masks of everything in an image, parts and wholes, from clicks on whatever has no mask yet."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from deixis.model.image import Size
from deixis.model.nets.sam import Sam, prompts_at_once

_AREA = 0.0008, 0.7  # shares of the image: below is a speck, and above is the whole scene
_DUPLICATE_IOU = 0.75
_CELLS = 128  # on each side of the map of what has no mask yet
_SURE_QUALITY, _SURE_LOGIT = 0.5, 2.0  # a mask under this quality explains only the places over this logit


@torch.no_grad()
def automatic_masks(sam: Sam, features: Tensor, size: Size, clicks_per_side: int, min_quality: float) -> Tensor:
    """Logits [masks, h, w] over the image, best first. `min_quality` bounds SAM's own estimate of their IoU."""
    logits, quality = _click_around(sam, features, size, clicks_per_side**2)
    coarse = (F.adaptive_avg_pool2d(logits, 96) > 0).flatten(1).float()
    areas, shared = coarse.sum(1), coarse @ coarse.T
    overlaps = shared / (areas + areas[:, None] - shared).clamp_min(1)
    usable = (quality >= min_quality) & (coarse.mean(1) >= _AREA[0]) & (coarse.mean(1) <= _AREA[1])
    kept: list[int] = []
    for index in quality.argsort(descending=True, stable=True).tolist():
        if usable[index] and not (overlaps[index, kept] > _DUPLICATE_IOU).any():
            kept.append(index)
    return logits[kept]


def _click_around(sam: Sam, features: Tensor, size: Size, most: int) -> tuple[Tensor, Tensor]:
    """Three masks a click. Its smallest mask is then explained, so small things are left as gaps and get clicks."""
    unexplained, results = np.ones((_CELLS, _CELLS), bool), []
    while clicks := _take_gaps(unexplained, min(most, prompts_at_once(features.device))):
        most -= len(clicks)
        logits, quality = (
            one.cpu() for one in sam.segment(features, size, torch.tensor(clicks)[:, None], several=True)
        )
        results.append((logits.flatten(0, 1), quality.flatten()))
        smallest = torch.arange(len(clicks)), (logits > 0).sum((2, 3)).argmin(1)
        needed = torch.where(quality[smallest] > _SURE_QUALITY, 0, _SURE_LOGIT)
        unexplained &= (F.adaptive_max_pool2d(logits[smallest], _CELLS) <= needed[:, None, None]).all(0).numpy()
    all_logits, qualities = zip(*results, strict=True)
    return torch.cat(all_logits), torch.cat(qualities)


def _take_gaps(unexplained: np.ndarray, count: int) -> list[tuple[float, float]]:
    """The middles of the widest gaps, as x, y in the unit frame. Each is struck off, so none is clicked twice."""
    clicks, (rows, columns) = [], np.indices(unexplained.shape)
    for _ in range(count):
        room = ndimage.distance_transform_edt(np.pad(unexplained, 1))[1:-1, 1:-1]
        row, column = divmod(int(room.argmax()), _CELLS)
        if room[row, column] <= 1:  # only the lines between masks are left
            break
        unexplained &= np.hypot(rows - row, columns - column) > max(1, room[row, column] / 2)
        clicks.append(((column + 0.5) / _CELLS, (row + 0.5) / _CELLS))
    return clicks
