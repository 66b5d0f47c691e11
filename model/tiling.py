"""Small objects in large images: which tiles look for which sizes, and how their findings become one list.

The finest tiles have the tower's own side, so they show native pixels. Each coarser level is three times as wide.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torchvision.ops import nms

from deixis.model.image import Size
from deixis.model.results import Detection

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

# Tiles overlap by this share, so an object up to that share of their side is whole in one of them.
OVERLAP = 0.25
_LEVEL_RATIO = 3
_DUPLICATE_IOU = 0.4
_EDGE = 0.004  # a box this near a tile's edge was cut by it
_SURROUNDINGS = 2.5  # a zoomed view's side, over its region's
_LEAST_ZOOMED, _MOST_ZOOMED = 0.25, 0.75  # that side, over the image's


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


def window_around(box: Sequence[float], size: Size) -> Window:
    """A crop that shows `box` large, with its surroundings; the whole image if that is not much wider."""
    side = int(max(_SURROUNDINGS * _extent(box), _LEAST_ZOOMED * max(size), 1))
    if side > _MOST_ZOOMED * max(size):
        return 0, 0, *size
    corner = (np.add(box[:2], box[2:]) - side) / 2
    left, top = corner.clip(0, np.maximum(np.subtract(size, side), 0)).astype(int).tolist()
    return left, top, min(left + side, size[0]), min(top + side, size[1])


def search_tiles(
    locate: Callable[[Window], list[list[Detection]]], size: Size, sides: list[int]
) -> list[list[tuple[Window, Detection]]]:
    """For each phrase, what `locate` finds in the whole image and in the tiles of `sides`, best first."""
    whole = 0, 0, *size
    if not sides:
        return [[(whole, one) for one in some] for some in locate(whole)]
    found = [[(whole, len(sides), one) for one in some] for some in locate(whole)]
    for level, side in enumerate(sides):
        for window in tile_windows(size, side):
            for some, more in zip(found, locate(window), strict=True):
                some += [(window, level, one) for one in more]
    return [merge_tiles(some, size, sides) for some in found]


def merge_tiles(
    found: Sequence[tuple[Window, int, Detection]], size: Size, sides: list[int]
) -> list[tuple[Window, Detection]]:
    """Each object once, best first. `found` has each detection's window and level; the whole image's is last."""
    kept, boxes = [], []
    for window, level, one in found:
        box = np.add(one.box, window[:2] * 2)
        inner = np.array([window[0] > 0, window[1] > 0, window[2] < size[0], window[3] < size[1]])
        is_cut = (inner & (np.abs(box - window) <= _EDGE * _extent(window))).any()
        # Levels share a band of sizes, so that a slightly wrong box is not dropped by both.
        too_small = level > 0 and _extent(one.box) < 0.75 * OVERLAP * sides[level - 1]
        too_large = level < len(sides) and _extent(one.box) > 1.5 * OVERLAP * sides[level]
        if not (is_cut or too_small or too_large):
            kept.append((window, one))
            boxes.append(box.tolist())
    scores = torch.tensor([one.score for _, one in kept])
    return [kept[index] for index in nms(torch.tensor(boxes).float().view(-1, 4), scores, _DUPLICATE_IOU)]


def _extent(box: Sequence[float]) -> float:
    return max(box[2] - box[0], box[3] - box[1])
