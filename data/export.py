"""Results for other programs: as plain JSON with their masks, as a COCO file, and as `supervision` detections."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NotRequired

import numpy as np
from pydantic import FiniteFloat
from typing_extensions import TypedDict  # pydantic cannot check typing's own before Python 3.12

from deixis.data.masks import check_mask, decode_mask, encode_mask
from deixis.model.compact_mask import CompactMask
from deixis.model.errors import naming_extras
from deixis.model.image import Size
from deixis.model.results import Grounding, Instance

if TYPE_CHECKING:
    import supervision

_Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # x1, y1, x2, y2


class RunLengths(TypedDict):
    """COCO's compressed RLE."""

    size: list[int]  # height, width
    counts: str


class InstanceJson(TypedDict):
    box: _Box
    score: FiniteFloat
    area: int
    mask: RunLengths


class GroundingJson(TypedDict):
    phrase: str
    span: tuple[int, int]
    instances: list[InstanceJson]


class LabelJson(TypedDict):
    text: str
    score: FiniteFloat


class ImageResult(TypedDict):
    """One line of a batch's JSONL file, and one answer of the HTTP API."""

    file_name: NotRequired[str]
    width: int
    height: int
    text: NotRequired[str]
    groundings: NotRequired[list[GroundingJson]]
    captions: NotRequired[list[str]]
    labels: NotRequired[list[LabelJson]]
    boxes: NotRequired[list[_Box]]  # of the regions that the captions or labels are about


def write_mask(mask: np.ndarray) -> RunLengths:
    return json.loads(encode_mask(mask))


def read_mask(runs: RunLengths, size: Size) -> np.ndarray:
    """bool [height, width]. Runs that do not cover an image of `size` are an error."""
    return decode_mask(check_mask(runs, size) or "", size)


def write_groundings(groundings: Iterable[Grounding]) -> list[dict[str, Any]]:
    return [
        found.summary() | {"instances": [one.summary() | {"mask": write_mask(one.mask)} for one in found.instances]}
        for found in groundings
    ]


def read_groundings(result: ImageResult) -> list[Grounding]:
    def instance(one: InstanceJson) -> Instance:
        x1, y1, x2, y2 = one["box"]
        mask = read_mask(one["mask"], (result["width"], result["height"]))
        return Instance((x1, y1, x2, y2), CompactMask.of(mask), one["score"])

    return [
        Grounding(found["phrase"], (found["span"][0], found["span"][1]), list(map(instance, found["instances"])))
        for found in result.get("groundings", [])
    ]


def to_coco(results: Iterable[ImageResult]) -> dict[str, Any]:
    """Each phrase or label is a category. COCO has no form for an image's labels, so they go in its own entry."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    categories: dict[str, int] = {}

    def category(name: str) -> dict[str, int]:
        return {"category_id": categories.setdefault(name, len(categories) + 1)}

    def annotate(**fields: Any) -> None:
        annotations.append({"id": len(annotations) + 1, "image_id": len(images), **fields})

    for number, result in enumerate(results, start=1):
        size = {"width": result["width"], "height": result["height"]}
        images.append({"id": number, "file_name": result.get("file_name", "image"), **size})
        for found in result.get("groundings", []):
            named = category(found["phrase"])
            for one in found["instances"]:
                outline = {"area": one["area"], "segmentation": one["mask"]}
                annotate(**named, **_coco_box(one["box"]) | outline, score=one["score"])
        boxes, captions = result.get("boxes", []), result.get("captions", [])
        for caption, box in zip(captions, boxes, strict=False):
            annotate(**category("region"), **_coco_box(box), caption=caption)
        for caption in [*captions[len(boxes) :], *filter(None, [result.get("text")])]:
            annotate(caption=caption)
        if "labels" in result:
            images[-1]["labels"] = [{**category(one["text"]), "score": one["score"]} for one in result["labels"]]
    listed = [{"id": number, "name": name} for name, number in categories.items()]
    return {"info": {}, "images": images, "annotations": annotations, "categories": listed}


def _coco_box(box: _Box) -> dict[str, Any]:
    x1, y1, x2, y2 = box
    width, height = round(x2 - x1, 2), round(y2 - y1, 2)
    return {"bbox": [x1, y1, width, height], "area": round(width * height, 2), "iscrowd": 0}


def to_supervision(groundings: Sequence[Grounding]) -> "supervision.Detections":
    """An instance's `class_id` is its grounding's index, and its `class_name` the phrase."""
    with naming_extras():
        import supervision

    found = [(index, one) for index, grounding in enumerate(groundings) for one in grounding.instances]
    return supervision.Detections(
        xyxy=np.array([one.box for _, one in found], np.float32).reshape(-1, 4),
        mask=np.stack([one.mask for _, one in found]) if found else None,
        confidence=np.array([one.score for _, one in found], np.float32),
        class_id=np.array([index for index, _ in found], int),
        data={"class_name": np.array([groundings[index].phrase for index, _ in found], str)},
    )
