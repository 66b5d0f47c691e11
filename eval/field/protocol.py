"""LERF-OVS's 2D protocol, as LangSplat's evaluation applies it. Maps are [levels, height, width] of relevancy."""

import cv2
import numpy as np
from scipy import ndimage

_BLUR_SIDE, _MAJORITY_SIDE = 30, 7
_THRESHOLD = 0.4  # of the range stretched to -1..1, and so 0.7 of the way from the lowest value to the highest


def fill_polygon(points: list[tuple[float, float]], size: tuple[int, int]) -> np.ndarray:
    """bool [height, width]. Coordinates are truncated."""
    return cv2.fillPoly(np.zeros(size[::-1], np.uint8), [np.array(points).astype(np.int32)], [1]).astype(bool)


def blur(maps: np.ndarray) -> np.ndarray:
    kernel = np.full((_BLUR_SIDE, _BLUR_SIDE), 1 / _BLUR_SIDE**2)
    return np.stack([cv2.filter2D(level, -1, kernel) for level in maps])


def segment(maps: np.ndarray, blurred: np.ndarray) -> np.ndarray:
    """bool [height, width]. It selects something in any map that is not flat."""
    level = _highest((maps + blurred) / 2)
    stretched = 2 * (level - level.min()) / (level.max() - level.min() + 1e-9) - 1
    return _majority(stretched > _THRESHOLD)


def peaks_in_boxes(blurred: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """For each pixel that has the highest value, whether it lies in any of `boxes` [n, 4], edges included."""
    level = _highest(blurred)
    peaks, corners = np.argwhere(level == level.max())[:, None, ::-1], np.sort(boxes.reshape(-1, 2, 2), axis=1)
    inside: np.ndarray = np.asarray(((peaks >= corners[:, 0]) & (peaks <= corners[:, 1])).all(2))
    return inside.sum(1) > 0


def _highest(maps: np.ndarray) -> np.ndarray:
    return maps[maps.max((1, 2)).argmax()]


def _majority(mask: np.ndarray) -> np.ndarray:
    """Ties go to the background, and the last row and column have no vote."""
    votes = np.where(mask, 1, -1)
    votes[-1] = votes[:, -1] = 0
    for axis in (0, 1):
        votes = ndimage.convolve1d(votes, np.ones(_MAJORITY_SIDE, int), axis, mode="constant")
    return votes > 0
