"""Between the unit frame, which spans the image from 0 to 1 on each axis, and an encoder's square input.

An encoder that pads sees the image in a window of its square. Its outputs are cut back to that window at once, so
nothing downstream knows about padding.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from deixis.model.image import Size

Fit = Literal["stretch", "pad-centre", "pad-corner"]


def _placement(size: Size, side: int, fit: Fit) -> tuple[int, int, int, int]:
    if fit == "stretch":
        return 0, 0, side, side
    width, height = (max(1, int(length * side / max(size) + 0.5)) for length in size)
    left, top = ((side - width) // 2, (side - height) // 2) if fit == "pad-centre" else (0, 0)
    return left, top, width, height


def fit_square(image: Image.Image, side: int, fit: Fit, fill: list[float], resample: int) -> Image.Image:
    """`image` in a square of `side` pixels. `fill` is the padding's colour, from 0 to 1."""
    left, top, width, height = _placement(image.size, side, fit)
    square = Image.new("RGB", (side, side), tuple(round(255 * value) for value in fill))
    square.paste(image.resize((width, height), resample), (left, top))
    return square


def windows(sizes: list[Size], side: int, fit: Fit) -> Tensor:
    """[images, 2, 2]: the origin, then the extent, of each image in its square, as x, y shares of `side`."""
    return torch.tensor([_placement(size, side, fit) for size in sizes]).view(-1, 2, 2) / side


def cut_to_image(maps: Tensor, sizes: list[Size], side: int, fit: Fit) -> Tensor:
    """[images, channels, h, w] over the square, resampled to the same shape over the image alone."""
    if fit == "stretch":
        return maps
    origin, extent = windows(sizes, side, fit).to(maps.device).unbind(1)
    return read_at(maps, origin[:, None, None] + extent[:, None, None] * cell_centres(maps)).to(maps.dtype)


def cell_centres(maps: Tensor) -> Tensor:
    """[h, w, 2]: x, y in the unit frame for each cell of `maps` [..., h, w]."""
    y, x = ((torch.arange(length, device=maps.device) + 0.5) / length for length in maps.shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def read_at(maps: Tensor, points: Tensor) -> Tensor:
    """Bilinear fp32 values [n, channels, a, b] of `maps` [n, channels, h, w] at unit x, y `points` [n, a, b, 2]."""
    return F.grid_sample(maps.float(), 2 * points - 1, padding_mode="border", align_corners=False)
