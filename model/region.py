"""A place in an image that a user points at."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from deixis.model.errors import DeixisError
from deixis.model.image import Box, Size
from deixis.model.limits import MAX_STROKE_POINTS, require_few

# A click or a stroke covers this share of each side: Ferret's 11 pixels in 336.
BRUSH = 11 / 336
# Multiples of these, modulo 1, fill a cube evenly, so sampling needs no random numbers.
_EVEN_STEPS = 1.2207440846 ** -np.arange(1.0, 4.0)


@dataclass(frozen=True, eq=False)
class Region:
    """Make one with `point`, `box`, `scribble` or `mask`. Coordinates are pixels of the displayed image.

    `name` is the word that the model reads before the coordinates. With `snap`, SAM first turns a click or a box
    into the outline of the object under it.
    """

    kind: Literal["point", "box", "scribble", "mask"]
    data: np.ndarray  # [points, 2] as x, y; for a mask, bool [height, width]
    name: str = "region"
    snap: bool = False

    @classmethod
    def point(cls, x: float, y: float, *, name: str = "region", snap: bool = False) -> "Region":
        return cls("point", _coordinates([[x, y]]), name, snap)

    @classmethod
    def box(cls, x1: float, y1: float, x2: float, y2: float, *, name: str = "region", snap: bool = False) -> "Region":
        corners = _coordinates([[x1, y1], [x2, y2]])
        if (corners[1] <= corners[0]).any():
            raise DeixisError(f"a box is x1, y1, x2, y2 with x1 < x2 and y1 < y2, not {corners.ravel().tolist()}")
        return cls("box", corners, name, snap)

    @classmethod
    def scribble(cls, points: ArrayLike, *, name: str = "region") -> "Region":
        """A stroke through `points`, each an x, y pair."""
        require_few(stroke := _coordinates(points), "points of a scribble", MAX_STROKE_POINTS)
        return cls("scribble", stroke, name)

    @classmethod
    def mask(cls, mask: ArrayLike, *, name: str = "region") -> "Region":
        """The non-zero pixels of an array of the image's height and width."""
        values = np.asarray(mask)
        if values.ndim != 2:
            raise DeixisError(f"a mask has shape (height, width), not {values.shape}")
        if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise DeixisError("a mask holds booleans or finite numbers")
        pixels = values.astype(bool)
        if not pixels.any():
            raise DeixisError("the mask is empty")
        return cls("mask", pixels, name)

    def bounds(self, size: Size) -> Box:
        """The enclosing box, cut to an image of `size`. A region that does not fit that image is an error."""
        width, height = size
        if self.kind == "mask":
            if self.data.shape != (height, width):
                raise DeixisError(f"the mask has shape {self.data.shape}, but the image's is {(height, width)}")
            columns, rows = np.flatnonzero(self.data.any(0)), np.flatnonzero(self.data.any(1))
            return float(columns[0]), float(rows[0]), float(columns[-1] + 1), float(rows[-1] + 1)
        low, high = self.data.min(0), self.data.max(0)
        outside = (low >= size) | (high <= 0) if self.kind == "box" else (low > size) | (high < 0)
        if outside.any():
            where = low if self.kind == "point" else np.r_[low, high]
            raise DeixisError(f"the {self.kind} at {where.tolist()} lies outside the {width} x {height} image")
        (x1, y1), (x2, y2) = np.clip([low, high], 0, size).tolist()
        return x1, y1, x2, y2

    def within(self, window: tuple[int, int, int, int]) -> "Region":
        """The same place in the crop x1, y1, x2, y2 of its image."""
        left, top, right, bottom = window
        return replace(self, data=self.data[top:bottom, left:right] if self.kind == "mask" else self.data - (left, top))

    def sample_points(self, size: Size, count: int) -> np.ndarray:
        """[count, 2] x, y in the unit frame, spread evenly over the region and the same on every call."""
        spread = (0.5 + np.arange(count)[:, None] * _EVEN_STEPS) % 1
        jitter, along = spread[:, :2], spread[:, 2]
        x1, y1, x2, y2 = self.bounds(size)
        if self.kind == "box":
            pixels = (x1, y1) + jitter * (x2 - x1, y2 - y1)
        elif self.kind == "mask":
            inside = np.flatnonzero(self.data)
            rows, columns = np.divmod(inside[(along * len(inside)).astype(int)], size[0])
            pixels = np.stack([columns, rows], 1) + jitter
        else:
            travelled = np.r_[0, np.linalg.norm(np.diff(self.data, axis=0), axis=1).cumsum()]
            pixels = np.stack([np.interp(along * travelled[-1], travelled, axis) for axis in self.data.T], 1)
            pixels += (jitter - 0.5) * BRUSH * np.array(size)
        return (pixels / size).clip(0, 1).astype(np.float32)


def _coordinates(points: ArrayLike) -> np.ndarray:
    try:
        array = np.array(points, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise DeixisError(f"coordinates are numbers in x, y pairs, not {points!r:.80}") from None
    if array.ndim != 2 or array.shape[1] != 2 or not len(array) or not (np.abs(array) < 1e9).all():
        raise DeixisError(f"coordinates are finite x, y pairs, not {points!r:.80}")
    return array
