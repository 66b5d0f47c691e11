"""The work behind each route, done on the worker's thread."""

import base64
import io
from typing import Any

import torch

from deixis.data.export import write_groundings, write_mask
from deixis.data.images import shrunk
from deixis.model.errors import DeixisError
from deixis.model.grounded import GroundedModel
from deixis.model.nets.sam import to_mask
from deixis.scripts.web.inputs import AskInput, ImageInput, OutlineInput, read_image, read_regions
from deixis.scripts.web.worker import OnText

_PREVIEW_SIDE = 2048


def ask(model: GroundedModel, request: AskInput, on_text: OnText | None = None) -> dict[str, Any]:
    """Each text that `on_text` gets is a beginning of the reply's."""
    image, tokens = None if request.image is None else read_image(request.image), 0
    writes_boxes = request.grounded and model.network.config.style == "text"  # which the reply's text will not hold

    def count_and_tell(text: str) -> None:
        nonlocal tokens
        tokens += 1
        if on_text:
            on_text(text.partition("[")[0].rstrip() if writes_boxes else text)

    reply = model.chat(
        image,
        request.question,
        read_regions(request.regions, image),
        request.grounded,
        marks=read_regions(request.marks, image, "mark"),
        history=request.history,
        max_new_tokens=request.max_new_tokens,
        temperature=request.temperature,
        explain=request.explain,
        on_text=count_and_tell,
    )
    result = reply.summary() | {"groundings": write_groundings(reply.groundings)}
    result["truncated"] = tokens >= request.max_new_tokens
    return result if image is None else {"width": image.width, "height": image.height, **result}


def preview(request: ImageInput) -> dict[str, Any]:
    """The image as the model gets it. Browsers read fewer formats, and some of them differently."""
    image, file = read_image(request.image), io.BytesIO()
    shrunk(image, _PREVIEW_SIDE, _PREVIEW_SIDE).save(file, "JPEG", quality=92, subsampling=0)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"width": image.width, "height": image.height, "preview": url}


def outline(model: GroundedModel, request: OutlineInput) -> dict[str, Any]:
    """What a click or box stands for when it snaps."""
    image = read_image(request.image)
    (region,) = read_regions([request.region], image)
    if region.kind not in ("point", "box"):
        raise DeixisError("only a point or a box snaps to an outline")
    with torch.no_grad():
        mask = to_mask(model.network.sam.outline(model.encode(image).sam, image.size, region), image.size)
    return {"width": image.width, "height": image.height, "mask": write_mask(mask)}
