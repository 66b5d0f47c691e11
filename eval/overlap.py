"""How well predicted instances cover labelled objects."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from deixis.data.masks import decode_mask
from deixis.data.records import LabelledObject
from deixis.model.image import Size

HIT_IOU = 0.5  # from here on, a box has found its object


def box_ious(predicted: Sequence[Sequence[float]], labelled: Sequence[Sequence[float]]) -> np.ndarray:
    """[predicted, labelled], for x1, y1, x2, y2 boxes."""
    return box_iou(*(torch.tensor(boxes, dtype=torch.float64).view(-1, 4) for boxes in (predicted, labelled))).numpy()


def matched_ious(ious: np.ndarray) -> np.ndarray:
    """[labelled]: each object's IoU after one-to-one matching of `ious` [predicted, labelled]; 0 if it has no match."""
    rows, columns = linear_sum_assignment(ious, maximize=True)
    matched = np.zeros(ious.shape[1])
    matched[columns] = ious[rows, columns]
    return matched


def best_iou(box: Sequence[float] | None, labelled: Sequence[Sequence[float]]) -> float:
    """With whichever of `labelled` it fits best; 0 for no box."""
    return float(np.nan_to_num(box_ious([box], labelled)).max(initial=0)) if box else 0.0


def union_mask(encoded: Iterable[str | None], size: Size) -> np.ndarray:
    """bool [height, width]."""
    union = np.zeros(size[::-1], bool)
    for one in filter(None, encoded):
        union |= decode_mask(one, size)
    return union


def mask_overlap(predicted: Iterable[str | None], objects: Sequence[LabelledObject], size: Size) -> tuple[int, int]:
    """The pixels that both sides cover, and that either does. Those that only a crowd covers count for neither."""
    truth, crowds = (union_mask((one["mask"] for one in objects if one["crowd"] == side), size) for side in (0, 1))
    found = union_mask(predicted, size) & (truth | ~crowds)
    return int(np.count_nonzero(found & truth)), int(np.count_nonzero(found | truth))


def covered_share(objects: Sequence[LabelledObject], size: Size) -> float:
    """Of the image, by their masks; an object with none covers its box."""
    covered = union_mask((one["mask"] for one in objects), size)
    for x1, y1, x2, y2 in (map(round, one["box"]) for one in objects if not one["mask"]):
        covered[y1:y2, x1:x2] = True
    return np.count_nonzero(covered) / covered.size
