"""Small objects in large images: which tiles look for which sizes, and how their findings become one list.

The finest tiles have the tower's own side, so they show native pixels. Each coarser level is three times as wide.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torchvision.ops import nms

from deixis.model.image import Size
from deixis.model.results import Instance

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

# Tiles overlap by this share, so an object up to that share of their side is whole in one of them.
OVERLAP = 0.25
_LEVEL_RATIO = 3
_DUPLICATE_IOU = 0.4
_EDGE = 0.004  # a box this near a tile's edge was cut by it


def tile_sides(size: Size, tower_side: int) -> list[int]:
    """Finest first. An image of less than twice the tower's side has none."""
    sides: list[int] = []
    while 2 * (side := tower_side * _LEVEL_RATIO ** len(sides)) <= max(size):
        sides.append(side)
    return sides


def side_for(box: Sequence[float], sides: list[int]) -> int | None:
    """The finest side whose tiles must hold `box` whole, or None if it is for the whole image to find."""
    return next((side for side in sides if _extent(box) <= OVERLAP * side), None)


def tile_windows(size: Size, side: int) -> list[Window]:
    starts = [
        np.linspace(0, max(0, length - side), max(0, -((side - length) // int(side * (1 - OVERLAP)))) + 1)
        for length in size
    ]
    return [
        (int(x), int(y), min(int(x) + side, size[0]), min(int(y) + side, size[1])) for y, x in product(*starts[::-1])
    ]


def merge_tiles(found: Sequence[tuple[Window, int, list[Instance]]], size: Size, sides: list[int]) -> list[Instance]:
    """`found` has each window, its level and its instances in its own pixels. The whole image is level `len(sides)`."""
    kept = []
    for window, level, instances in found:
        (left, top), margin = window[:2], _EDGE * _extent(window)
        inner = np.array([window[0] > 0, window[1] > 0, window[2] < size[0], window[3] < size[1]])
        for one in instances:
            x1, y1, x2, y2 = box = (one.box[0] + left, one.box[1] + top, one.box[2] + left, one.box[3] + top)
            is_cut = (inner & (np.abs(np.subtract(box, window)) <= margin)).any()
            # Levels share a band of sizes, so that a slightly wrong box is not dropped by both.
            too_small = level > 0 and _extent(box) < 0.75 * OVERLAP * sides[level - 1]
            too_large = level < len(sides) and _extent(box) > 1.5 * OVERLAP * sides[level]
            if not (is_cut or too_small or too_large):
                kept.append(replace(one, box=(x1, y1, x2, y2), compact_mask=one.compact_mask.moved(left, top, size)))
    boxes, scores = (
        torch.tensor([one.box for one in kept]).float().view(-1, 4),
        torch.tensor([one.score for one in kept]),
    )
    return [kept[index] for index in nms(boxes, scores, _DUPLICATE_IOU)]


def _extent(box: Sequence[float]) -> float:
    return max(box[2] - box[0], box[3] - box[1])
