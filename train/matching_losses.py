"""Losses of the open-vocabulary head, whose boxes all phrases share. Each is a sum, as in `losses`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from deixis.model.frames import cell_centres
from deixis.model.nets.head import Proposals
from deixis.train.losses import Matching

_CELLS = 24  # that learn an object's box
_POOR_IOU, _GOOD_IOU = 0.25, 0.8  # of boxes that should score 0 and 1
_FULL_CELLS = 4  # a large object's many cells weigh as much as this many
_FULL_SIDE = 1 / 8  # a smaller object's box, which the grid cannot resolve, weighs less


def shared_box_losses(proposals: Proposals, boxes: list[Tensor]) -> tuple[dict[str, Tensor], Matching]:
    """`boxes` are each phrase's [objects, 4] in the unit frame; further phrases of `proposals` are stand-ins.

    One-to-one matching would call a good box wrong for being second best. Here a cell's score learns its box's IoU.
    """
    logits = proposals.logits[: len(boxes)]
    wanted = torch.cat([proposals.boxes.detach()[:0, 0], *boxes])
    phrases = torch.from_numpy(np.repeat(np.arange(len(boxes)), [len(some) for some in boxes]))
    owners = phrases.to(wanted.device, non_blocking=True)
    with torch.no_grad():
        overlaps = _paired_iou(proposals.boxes[owners].clamp(0, 1), wanted[:, None])  # [objects, cells]
        cells, shares = _choose_cells(wanted, overlaps, logits[owners].sigmoid())
        quality = ((overlaps - _POOR_IOU) / (_GOOD_IOU - _POOR_IOU)).clamp(0, 1)
        quality = quality.maximum(torch.zeros_like(quality).scatter(1, cells[:, :1], 0.1))
        damping = torch.where(quality > 0, (_FULL_CELLS / quality.sum(1, keepdim=True)).clamp_max(1), 1.0)
        rows = owners[:, None].expand_as(quality)
        targets = torch.zeros_like(logits).scatter_reduce(0, rows, quality, "amax")
        weights = torch.ones_like(logits).scatter_reduce(0, rows, damping, "amin")

    predicted = proposals.boxes[owners[:, None], cells]
    repeated = wanted[:, None].expand_as(predicted)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    focal = (entropy * (logits.sigmoid() - targets).square() * weights).sum()
    # Whatever the scores' level, the best box of a phrase that is there should be a good one.
    present = phrases.unique().to(wanted.device, non_blocking=True)
    ranked = logits[present]
    ranking = (ranked.logsumexp(1) - (ranked + (targets[present].square() + 1e-9).log()).logsumexp(1)).sum()
    # The factors let the default weights serve both heads.
    losses = {
        "focal": focal / 8 + ranking / 4,
        "l1": 0.4 * ((predicted - repeated).abs().sum(-1) * shares).sum(),
        "giou": (generalized_box_iou_loss(predicted, repeated) * shares).sum(),
    }
    return losses, Matching(phrases, cells[:, 0], torch.arange(len(wanted)))


def _choose_cells(wanted: Tensor, overlaps: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """For each object, the central cells that already fit it best, best first, and each one's share of its loss."""
    grid = math.isqrt(overlaps.shape[1])
    places = cell_centres(overlaps.new_zeros(1, grid, grid)).flatten(0, 1)
    centres, sides = (wanted[:, 2:] + wanted[:, :2]) / 2, (wanted[:, 2:] - wanted[:, :2]).clamp_min(2 / grid)
    central = (1 - (2 * (places - centres[:, None]) / sides[:, None]).square()).clamp_min(0).prod(-1)
    fits, cells = (central.sqrt() * (overlaps + 0.05) * scores**0.25).topk(min(_CELLS, grid * grid))
    shares = F.normalize(fits.square(), p=1, eps=1e-20)
    return cells, shares * (sides.prod(-1, keepdim=True).sqrt() / _FULL_SIDE).clamp_max(1)


def _paired_iou(first: Tensor, second: Tensor) -> Tensor:
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp_min(0).prod(-1)
    areas = sum((one[..., 2:] - one[..., :2]).prod(-1) for one in (first, second))
    return shared / (areas - shared + 1e-9)
