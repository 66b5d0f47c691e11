"""Grounding losses. Each is a sum, so that the engine can divide by counts taken over the whole step."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou_loss, sigmoid_focal_loss

from deixis.model.nets.head import Proposals
from deixis.train.recipe import LossWeights


@dataclass(frozen=True)
class Matching:
    """One entry for each matched cell, those of an object together and its cheapest first. On the CPU."""

    phrases: Tensor
    cells: Tensor
    objects: Tensor  # indices into all phrases' objects, joined


@torch.no_grad()
def match(proposals: Proposals, boxes: list[Tensor], weights: LossWeights) -> Matching:
    """Hungarian matching of each phrase's cells to its `boxes` [objects, 4], in the unit frame.

    An object takes several cells: that learns much faster than one, and inference removes the duplicates.
    """
    counts = [len(some) for some in boxes]
    wanted = torch.cat([proposals.boxes[:0, 0], *boxes])[:, None]
    owners = torch.from_numpy(np.repeat(np.arange(len(boxes)), counts)).to(wanted.device)
    logits, predicted = proposals.logits, proposals.boxes[owners]
    focal = sigmoid_focal_loss(logits, torch.ones_like(logits)) - sigmoid_focal_loss(logits, torch.zeros_like(logits))
    # [objects, cells] for all phrases at once, so that a GPU is waited for only once.
    costs = weights.focal * focal[owners] + weights.l1 * (_centred(wanted) - _centred(predicted)).abs().sum(-1)
    costs += weights.giou * generalized_box_iou_loss(wanted.expand_as(predicted), predicted)

    entries: list[tuple[int, int, int]] = []
    first = 0
    for phrase, cost in enumerate(costs.nan_to_num(0, 0, 0).cpu().split(counts)):
        copies = max(1, min(weights.cells_per_object, cost.shape[1] // max(1, len(cost))))
        repeated = cost.numpy().repeat(copies, 0)
        pairs = sorted(
            zip(*linear_sum_assignment(repeated), strict=True), key=lambda pair: (pair[0] // copies, repeated[pair])
        )
        entries += [(phrase, int(cell), first + int(row) // copies) for row, cell in pairs]
        first += len(cost)
    return Matching(*torch.tensor(entries, dtype=torch.long).view(-1, 3).T.contiguous())


def box_losses(
    proposals: Proposals, boxes: list[Tensor], matching: Matching, weights: LossWeights
) -> dict[str, Tensor]:
    """`boxes` may be for fewer phrases than `proposals` has; the rest are stand-ins."""
    logits = proposals.logits[: len(boxes)]
    labels = torch.zeros_like(logits)
    labels[matching.phrases, matching.cells] = 1
    predicted = proposals.boxes[matching.phrases, matching.cells]
    wanted = torch.cat([predicted.detach()[:0], *boxes])[matching.objects]
    sums = {
        "focal": sigmoid_focal_loss(logits, labels, reduction="sum"),
        "l1": F.l1_loss(_centred(predicted), _centred(wanted), reduction="sum"),
        "giou": generalized_box_iou_loss(predicted, wanted, reduction="sum"),
    }
    return {name: value / weights.cells_per_object for name, value in sums.items()}


def mask_losses(logits: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """Both are [masks, h, w]; `masks` holds the covered share of each cell."""
    logits, masks = logits.flatten(1), masks.flatten(1)
    probabilities = logits.sigmoid()
    dice = 1 - (2 * (probabilities * masks).sum(1) + 1) / (probabilities.sum(1) + masks.sum(1) + 1)
    return {
        "bce": F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(1).sum(),
        "dice": dice.sum(),
    }


def _centred(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "xyxy", "cxcywh")
