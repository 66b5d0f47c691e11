"""What a folder's images and the server's requests are put through. Each gives the fields of an `ImageResult`."""

from collections.abc import Sequence
from typing import Any

from PIL import Image

from deixis.data.export import write_groundings
from deixis.model.conversation import CAPTION_PROMPTS
from deixis.model.grounded import GroundedModel
from deixis.model.region import Region


def ground(model: GroundedModel, image: Image.Image, phrases: Sequence[str], **options: Any) -> dict[str, Any]:
    return _about(image, groundings=write_groundings(model.ground(image, phrases, **options)))


def ground_all(model: GroundedModel, image: Image.Image, **options: Any) -> dict[str, Any]:
    return _about(image, groundings=write_groundings(model.ground_all(image, **options)))


def describe(model: GroundedModel, image: Image.Image, regions: Sequence[Region]) -> dict[str, Any]:
    """With no regions, the whole image."""
    captions = model.describe(image, regions) if regions else [model.chat(image, CAPTION_PROMPTS[0]).text]
    return _about(image, regions, captions=captions)


def recognize(model: GroundedModel, image: Image.Image, top_k: int, regions: Sequence[Region]) -> dict[str, Any]:
    """`regions` holds one, or none for the whole image."""
    labels = [one.summary() for one in model.recognize(image, top_k, *regions)]
    return _about(image, regions, labels=labels)


def _about(image: Image.Image, regions: Sequence[Region] = (), **found: Any) -> dict[str, Any]:
    boxes = {"boxes": [region.bounds(image.size) for region in regions]} if regions else {}
    return {"width": image.width, "height": image.height, **found, **boxes}
