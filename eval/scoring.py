"""Scoring a model on labelled records through its public calls, with a picture of each image's predictions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from PIL import Image

from deixis.data.loader import open_record_image
from deixis.data.masks import decode_mask
from deixis.data.records import LabelledObject, Record
from deixis.data.tasks import absent_names, objects_by_name, single_objects
from deixis.eval.metrics import MIN_AREA
from deixis.eval.overlap import box_ious, mask_iou, matched_ious
from deixis.model.conversation import CAPTION_PROMPTS
from deixis.model.drawing import draw_groundings, draw_regions
from deixis.model.errors import blame
from deixis.model.grounded import GroundedModel
from deixis.model.region import Region

_ABSENT_PER_IMAGE = 4
_PICTURE_SIDE = 800


class Score(TypedDict):
    value: float
    count: int


@dataclass
class ImageResult:
    """Each metric's values, all from 0 to 1 and better when higher."""

    values: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    pictures: dict[str, Image.Image] = field(default_factory=dict)


def score_record(model: GroundedModel, record: Record, vocabulary: Sequence[str]) -> ImageResult:
    """Scores what the model has been trained for and the record has labels for."""
    result = ImageResult()
    with blame(record["origin"]):
        image = open_record_image(record)
        if image is None:
            return result
        if model.can_ground and vocabulary:
            _score_grounding(model, image, record, vocabulary, result)
        if "sampler" in model.network.trained:
            _score_naming(model, image, record, result)
        if not result.pictures:
            caption = model.chat(image, CAPTION_PROMPTS[0], max_new_tokens=24).text
            result.pictures["caption"] = draw_regions(image, [Region.box(0, 0, *image.size)], [caption])
    for picture in result.pictures.values():
        picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    return result


def summarise(results: Iterable[ImageResult]) -> dict[str, Score]:
    values: dict[str, list[float]] = defaultdict(list)
    for result in results:
        for name, some in result.values.items():
            values[name] += some
    return {name: Score(value=float(np.mean(some)), count=len(some)) for name, some in sorted(values.items()) if some}


def _score_grounding(
    model: GroundedModel, image: Image.Image, record: Record, vocabulary: Sequence[str], result: ImageResult
) -> None:
    named, absent = objects_by_name(record), absent_names(record, vocabulary)
    rng = np.random.default_rng(list("".join(named).encode()))
    absent = [absent[index] for index in rng.permutation(len(absent))[:_ABSENT_PER_IMAGE]]
    groundings = model.ground(image, [*named, *absent])
    result.values["absent_rejected"] += [not grounding.instances for grounding in groundings[len(named) :]]
    result.pictures["ground"] = draw_groundings(image, groundings)

    for grounding, objects in zip(groundings, named.values(), strict=False):
        found, masks = grounding.instances, [_mask(one, image) for one in objects]
        large = [_is_large(one, mask, image) for one, mask in zip(objects, masks, strict=True)]
        ious = box_ious([one.box for one in found], [one["box"] for one in objects])
        result.values["box_iou"] += matched_ious(ious)[large].tolist()
        result.values["box_precision"] += (matched_ious(ious.T) >= 0.5).tolist()
        outlined = [(mask, is_large) for mask, is_large in zip(masks, large, strict=True) if mask is not None]
        if outlined:
            ious = np.array([[mask_iou(one.mask, mask) for mask, _ in outlined] for one in found]).reshape(
                -1, len(outlined)
            )
            result.values["mask_iou"] += matched_ious(ious)[[is_large for _, is_large in outlined]].tolist()


def _score_naming(model: GroundedModel, image: Image.Image, record: Record, result: ImageResult) -> None:
    regions, names = [], []
    for one in single_objects(record):
        mask = _mask(one, image)
        if _is_large(one, mask, image):
            regions.append(Region.box(*one["box"]) if mask is None else Region.mask(mask))
            names.append(one["name"])
    if regions:
        answers = model.describe(image, regions)
        result.values["named"] += [
            answer.lower().rstrip(".") == name.lower() for answer, name in zip(answers, names, strict=True)
        ]
        result.pictures["describe"] = draw_regions(image, regions, answers)


def _mask(one: LabelledObject, image: Image.Image) -> np.ndarray | None:
    return decode_mask(one["mask"], image.size) if one["mask"] else None


def _is_large(one: LabelledObject, mask: np.ndarray | None, image: Image.Image) -> bool:
    x1, y1, x2, y2 = one["box"]
    area = (x2 - x1) * (y2 - y1) if mask is None else mask.sum()
    return bool(area >= MIN_AREA * image.width * image.height)
