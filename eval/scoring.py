"""Scoring a model on labelled records through its public calls, with a picture of each image's predictions."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from PIL import Image

from deixis.data.images import open_record_image, shrunk
from deixis.data.masks import decode_mask
from deixis.data.records import LabelledObject, Record, box_area, objects_by_name, single_objects
from deixis.eval.metrics import MIN_AREA
from deixis.eval.overlap import box_ious, matched_ious
from deixis.model.compact_mask import CompactMask
from deixis.model.conversation import CAPTION_PROMPTS
from deixis.model.drawing import draw_groundings, draw_regions
from deixis.model.errors import blame
from deixis.model.grounded import GroundedModel
from deixis.model.region import Region

_ABSENT_PER_IMAGE = 4
_MAX_INSTANCES = 50  # more than are labelled; a half-trained model may offer thousands, and SAM would draw each
_PICTURE_SIDE = 800


class Score(TypedDict):
    value: float
    count: int


@dataclass
class ImageResult:
    """Each metric's values, all from 0 to 1 and better when higher."""

    values: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    pictures: dict[str, Image.Image] = field(default_factory=dict)


def score_record(model: GroundedModel, record: Record) -> ImageResult:
    """Scores what the model has been trained for and the record has labels for."""
    result = ImageResult()
    with blame(record["origin"]):
        image = open_record_image(record)
        if image is None:
            return result
        if model.can_ground and (objects_by_name(record) or record["absent"]):
            _score_grounding(model, image, record, result)
        if "sampler" in model.network.trained:
            _score_naming(model, image, record, result)
        if not result.pictures:
            caption = model.chat(image, CAPTION_PROMPTS[0], max_new_tokens=24).text
            result.pictures["caption"] = draw_regions(image, [Region.box(0, 0, *image.size)], [caption])
    result.pictures.update({name: shrunk(one, _PICTURE_SIDE, _PICTURE_SIDE) for name, one in result.pictures.items()})
    return result


def summarise(results: Iterable[ImageResult]) -> dict[str, Score]:
    values: dict[str, list[float]] = defaultdict(list)
    for result in results:
        for name, some in result.values.items():
            values[name] += some
    return {name: Score(value=float(np.mean(some)), count=len(some)) for name, some in sorted(values.items()) if some}


def _score_grounding(model: GroundedModel, image: Image.Image, record: Record, result: ImageResult) -> None:
    named = objects_by_name(record)
    rng = np.random.default_rng(list("".join(named).encode()))
    absent = [record["absent"][index] for index in rng.permutation(len(record["absent"]))[:_ABSENT_PER_IMAGE]]
    groundings = model.ground(image, [*named, *absent], limit=_MAX_INSTANCES + len(record["objects"]))
    result.values["absent_rejected"] += [not grounding.instances for grounding in groundings[len(named) :]]
    result.pictures["ground"] = draw_groundings(image, groundings)
    # A model that was trained on tiles is meant to find small objects too.
    min_area = 0 if model.network.config.tiles else MIN_AREA * image.width * image.height

    for grounding, (name, indices) in zip(groundings, named.items(), strict=False):
        found, objects = grounding.instances, [record["objects"][index] for index in indices]
        masks = [_mask(one, image) for one in objects]
        large = [
            (box_area(one) if mask is None else mask.area) >= min_area for one, mask in zip(objects, masks, strict=True)
        ]
        ious = box_ious([one.box for one in found], [one["box"] for one in objects])
        result.values["box_iou"] += matched_ious(ious)[large].tolist()
        if name not in record["partial"]:
            result.values["box_precision"] += (matched_ious(ious.T) >= 0.5).tolist()
        if outlined := [mask for mask in masks if mask]:
            ious = np.reshape([[one.compact_mask.iou(mask) for mask in outlined] for one in found], (-1, len(outlined)))
            result.values["mask_iou"] += matched_ious(ious)[[mask.area >= min_area for mask in outlined]].tolist()


def _score_naming(model: GroundedModel, image: Image.Image, record: Record, result: ImageResult) -> None:
    regions, objects = [], []
    for one in (record["objects"][index] for index in single_objects(record)):
        mask = _mask(one, image)
        if (box_area(one) if mask is None else mask.area) >= MIN_AREA * image.width * image.height:
            regions.append(Region.box(*one["box"]) if mask is None else Region.mask(mask.expand()))
            objects.append(one)
    if regions:
        answers = model.describe(image, regions)
        for answer, one in zip(answers, objects, strict=True):
            if one["name"] and not one["descriptions"]:
                result.values["named"].append(answer.lower().rstrip(".") == one["name"].lower())
                result.values["mentioned"].append(bool(re.search(rf"\b{re.escape(one['name'])}\b", answer, re.I)))
        result.pictures["describe"] = draw_regions(image, regions, answers)


def _mask(one: LabelledObject, image: Image.Image) -> CompactMask | None:
    return CompactMask.of(decode_mask(one["mask"], image.size)) if one["mask"] else None
