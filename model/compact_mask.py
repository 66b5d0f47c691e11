"""A mask held as the bits of its own window, so that many small objects in a large image cost little."""

from dataclasses import dataclass, replace

import numpy as np

from deixis.model.image import Size


@dataclass(frozen=True, eq=False)
class CompactMask:
    size: Size  # of the image
    window: tuple[int, int, int, int]  # x1, y1, x2, y2 around all of its pixels
    bits: np.ndarray
    area: int

    @classmethod
    def of(cls, mask: np.ndarray) -> "CompactMask":
        columns, rows = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
        x1, y1, x2, y2 = map(int, (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if len(rows) else (0, 0, 0, 0))
        inside = mask[y1:y2, x1:x2]
        return cls((mask.shape[1], mask.shape[0]), (x1, y1, x2, y2), np.packbits(inside), int(inside.sum()))

    def moved(self, left: int, top: int, size: Size) -> "CompactMask":
        """The mask of a tile, as one of the image of `size` that it was cut from."""
        x1, y1, x2, y2 = self.window
        return replace(self, size=size, window=(x1 + left, y1 + top, x2 + left, y2 + top))

    def inside(self) -> np.ndarray:
        """bool, of the window's height and width."""
        x1, y1, x2, y2 = self.window
        return np.unpackbits(self.bits, count=(y2 - y1) * (x2 - x1)).view(bool).reshape(y2 - y1, x2 - x1)

    def expand(self) -> np.ndarray:
        """bool, of the image's height and width."""
        mask, (x1, y1, x2, y2) = np.zeros(self.size[::-1], bool), self.window
        mask[y1:y2, x1:x2] = self.inside()
        return mask

    def iou(self, other: "CompactMask") -> float:
        """Two empty masks agree fully."""
        (x1, y1), (x2, y2) = (
            np.maximum(self.window[:2], other.window[:2]),
            np.minimum(self.window[2:], other.window[2:]),
        )
        shared = 0
        if x1 < x2 and y1 < y2:
            a, b = (
                one.inside()[y1 - one.window[1] : y2 - one.window[1], x1 - one.window[0] : x2 - one.window[0]]
                for one in (self, other)
            )
            shared = int(np.count_nonzero(a & b))
        return shared / (self.area + other.area - shared) if self.area + other.area else 1.0
