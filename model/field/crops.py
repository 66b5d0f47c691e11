"""Pictures of one masked thing."""

import numpy as np
from PIL import Image, ImageFilter

from deixis.model.region import Region

_DIMMING, _BLUR = 0.1, 2
_ENLARGEMENT, _MIN_ASPECT, _MIN_SIDE = 1.4, 0.7, 64


def crop_for_captioning(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """The mask's box, dim and blurred outside the mask, padded to a square with black."""
    x1, y1, x2, y2 = map(int, Region.mask(mask).bounds(image.size))
    crop, side = image.crop((x1, y1, x2, y2)), max(x2 - x1, y2 - y1)
    faded = crop.filter(ImageFilter.GaussianBlur(_BLUR)).point(lambda value: round(value * _DIMMING))
    square = Image.new("RGB", (side, side))
    square.paste(
        Image.composite(crop, faded, Image.fromarray(mask[y1:y2, x1:x2])),
        ((side - crop.width) // 2, (side - crop.height) // 2),
    )
    return square


def crop_with_surroundings(image: Image.Image, mask: np.ndarray) -> tuple[Image.Image, np.ndarray]:
    """The image and the mask, both cut to somewhat more than the mask's box."""
    low, high = np.reshape(Region.mask(mask).bounds(image.size), (2, 2))
    sides = np.maximum(_ENLARGEMENT * (high - low), max(_MIN_ASPECT * (high - low).max(), _MIN_SIDE))
    (x1, y1), (x2, y2) = ((low + high + [-sides, sides]) / 2).clip(0, image.size).astype(int).tolist()
    return image.crop((x1, y1, x2, y2)), mask[y1:y2, x1:x2]
