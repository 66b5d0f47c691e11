"""How well predicted instances cover labelled objects."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou


def box_ious(predicted: Sequence[Sequence[float]], labelled: Sequence[Sequence[float]]) -> np.ndarray:
    """[predicted, labelled], for x1, y1, x2, y2 boxes."""
    return box_iou(*(torch.tensor(boxes, dtype=torch.float64).view(-1, 4) for boxes in (predicted, labelled))).numpy()


def matched_ious(ious: np.ndarray) -> np.ndarray:
    """[labelled]: each object's IoU after one-to-one matching of `ious` [predicted, labelled]; 0 if it has no match."""
    rows, columns = linear_sum_assignment(ious, maximize=True)
    matched = np.zeros(ious.shape[1])
    matched[columns] = ious[rows, columns]
    return matched
