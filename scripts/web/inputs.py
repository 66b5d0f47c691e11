"""What requests hold. An image only ever arrives as its bytes: no text in a request is opened as a path or address."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Annotated

from PIL import Image, UnidentifiedImageError
from pydantic import BaseModel, ConfigDict, Field

from deixis.data.export import ImageResult, read_mask
from deixis.model.errors import DeixisError, blame
from deixis.model.image import UNREADABLE, Size, load_image
from deixis.model.limits import MAX_PIXELS, require_pixels
from deixis.model.region import Region

MAX_ITEMS = 100  # regions, marks, phrases, labels or turns in one request
_MAX_MASK_PIXELS = 4 * MAX_PIXELS  # of a request's mask regions together: a few bytes of runs unfold to a whole image
_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"]

Picture = Annotated[str, Field(description="An image file's bytes in base64, or as a data: URL.")]
Count = Annotated[int, Field(ge=1, le=MAX_ITEMS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Runs(_Strict):
    size: list[int]
    counts: str = Field(pattern="^(?:[P-o]{0,5}[0-O])+$", max_length=2**20)  # each run in six characters at most


class RegionInput(_Strict):
    """One of `point`, `box`, `scribble` and `mask`, in pixels."""

    point: tuple[float, float] | None = None
    box: tuple[float, float, float, float] | None = None
    scribble: list[tuple[float, float]] | None = Field(None, max_length=10_000)
    mask: _Runs | None = None
    name: str = "region"
    snap: bool = False

    def read(self, size: Size) -> Region:
        if sum(one is not None for one in (self.point, self.box, self.scribble, self.mask)) != 1:
            raise DeixisError("give one of point, box, scribble and mask")
        if self.point:
            return Region.point(*self.point, name=self.name, snap=self.snap)
        if self.box:
            return Region.box(*self.box, name=self.name, snap=self.snap)
        if self.mask:
            return Region.mask(read_mask({"size": self.mask.size, "counts": self.mask.counts}, size), name=self.name)
        return Region.scribble(self.scribble or [], name=self.name)


Regions = Annotated[list[RegionInput], Field(max_length=MAX_ITEMS, default_factory=list)]


class ImageInput(_Strict):
    image: Picture


class AskInput(_Strict):
    image: Picture | None = None
    question: str
    regions: Regions
    marks: Regions
    history: list[tuple[str, str]] = Field(max_length=MAX_ITEMS, default_factory=list)
    grounded: bool = False
    explain: bool = False
    max_new_tokens: int = Field(128, ge=1)
    temperature: float = Field(0.0, ge=0, allow_inf_nan=False)
    stream: bool = False


class _SearchInput(ImageInput):
    threshold: float | None = None
    tiles: bool | None = None


class GroundInput(_SearchInput):
    phrases: list[str] = Field(min_length=1, max_length=MAX_ITEMS)
    limit: Count | None = None


class GroundAllInput(_SearchInput):
    top_k: Count = 10


class DescribeInput(ImageInput):
    regions: Regions


class RecognizeInput(ImageInput):
    top_k: Count = 10
    region: RegionInput | None = None


class OutlineInput(ImageInput):
    region: RegionInput


class CocoInput(_Strict):
    results: list[ImageResult]


def read_image(text: str) -> Image.Image:
    header, _, encoded = text.rpartition(",")
    try:
        content = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        content = b""
    if not content or (header and not header.startswith("data:")):
        raise DeixisError(
            "image: send the file's bytes, in base64 or as a data: URL; the server opens no path or address"
        )
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        require_pixels(*image.size)
        image.load()
    except UnidentifiedImageError:
        raise DeixisError(f"{UNREADABLE}: it is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DeixisError(f"{UNREADABLE}: {error}") from None
    return load_image(image)


def read_regions(inputs: Sequence[RegionInput], image: Image.Image | None, what: str = "region") -> list[Region]:
    if not inputs:
        return []
    if image is None:
        raise DeixisError(f"a {what} needs an image")
    if sum(one.mask is not None for one in inputs) * image.width * image.height > _MAX_MASK_PIXELS:
        raise DeixisError(f"the masks together have more pixels than the limit of {_MAX_MASK_PIXELS:,}")
    regions = []
    for number, one in enumerate(inputs, start=1):
        with blame(f"{what} {number}"):
            regions.append(one.read(image.size))
            regions[-1].bounds(image.size)
    return regions
