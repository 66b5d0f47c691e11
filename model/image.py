"""Any image a user passes, as upright 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, ImageOps

from deixis.model.errors import DeixisError
from deixis.model.limits import MAX_IMAGE_BYTES, require_pixels, require_small

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray
Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]  # x1, y1, x2, y2

UNREADABLE = "cannot read the image"


@contextmanager
def open_image(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """With its header checked, and its pixels still to be decoded."""
    with _named(path):
        require_small(Path(path), MAX_IMAGE_BYTES)
        # Pillow would hand PostScript, which is a program, to Ghostscript.
        Image.init()
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=[name for name in Image.ID if name != "EPS"])
        with image:
            require_pixels(*image.size)
            yield image


def load_image(source: ImageLike) -> Image.Image:
    """The image as displayed: EXIF rotation applied, and transparency laid over white."""
    if isinstance(source, np.ndarray):
        return _displayed(_from_array(source))
    if isinstance(source, Image.Image):
        with _named(getattr(source, "filename", None) or "the PIL image"):  # it may not have been decoded yet
            return _displayed(source)
    if not isinstance(source, str | os.PathLike):
        raise DeixisError(f"an image is a path, a PIL image or a NumPy array, not {type(source).__name__}")
    with open_image(source) as image:
        return _displayed(image)


def load_mask(path: str | os.PathLike[str]) -> np.ndarray:
    """bool [height, width]: the pixels of a black and white image that are not black, or not transparent."""
    with open_image(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.has_transparency_data and not (opaque := np.asarray(image.convert("RGBA"))[..., 3] > 0).all():
        return opaque
    if file.format == "JPEG":  # its black is never quite black
        return np.asarray(image.convert("L")) > 127
    return np.atleast_3d(np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB"))).max(2) > 0


def hash_image(image: Image.Image) -> str:
    return f"{xxhash.xxh3_128_hexdigest(image.tobytes())}-{image.width}"


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise DeixisError(f"an image array has shape (height, width) or (height, width, 3 or 4), not {array.shape}")
    require_pixels(array.shape[1], array.shape[0])
    if array.dtype == np.uint16:
        array = (array >> 8).astype(np.uint8)
    elif array.dtype.kind in "fb" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255.0).astype(np.uint8)
    elif array.dtype != np.uint8:
        raise DeixisError(f"an image array holds uint8, uint16 or floats from 0 to 1, not these {array.dtype} values")
    return Image.fromarray(array)


@contextmanager
def _named(source: object) -> Iterator[None]:
    try:
        yield
    # Pillow's decoders raise all of these for a damaged file.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DeixisError(f"{source}: {UNREADABLE}: {getattr(error, 'strerror', None) or error}") from None


def _displayed(image: Image.Image) -> Image.Image:
    require_pixels(*image.size)
    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion would clip these modes to white or black.
    if image.mode.startswith("I"):
        image = _from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
