"""COCO's average precision. pycocotools matches the instances; the curves are drawn here, for every resample."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from deixis.eval.answers import Answer
from deixis.eval.cases import Case
from deixis.eval.statistics import Metric, Totals, divide

Shape = Literal["box", "mask"]
_COCO = Params("bbox")


@dataclass(frozen=True)
class Matches:
    """Of one class in one image, for objects of one range of sizes."""

    name: str
    objects: int
    scores: np.ndarray  # [detections]
    hits: np.ndarray  # bool [IoU thresholds, detections]
    ignored: np.ndarray  # the same shape


def ap_metrics(shape: Shape) -> dict[str, Metric]:
    """They read the mark `box_matches` or `mask_matches`."""
    key, every = f"{shape}_matches", range(len(_COCO.iouThrs))
    metrics = {
        f"{shape}_ap": Metric(f"{shape} AP over IoU 0.5 to 0.95", partial(_mean_ap, key, 0, every), key),
        f"{shape}_ap50": Metric(f"{shape} AP at IoU 0.5", partial(_mean_ap, key, 0, [0]), key),
    }
    for size, name in list(enumerate(_COCO.areaRngLbl))[1:]:
        metrics[f"{shape}_ap_{name}"] = Metric(
            f"{shape} AP of {name} objects", partial(_mean_ap, key, size, every), key
        )
    return metrics


def match(cases: Sequence[Case], answers: Sequence[Answer], shape: Shape) -> list[list[Matches]]:
    """For each case, one for each range of sizes, or none if it has neither objects nor detections.

    A case's notes give its class's `name`, its objects' `areas`, and whether the labels are `partial`.
    """
    truth: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    for number, (case, answer) in enumerate(zip(cases, answers, strict=True)):
        for one, area in zip(case.objects, case.notes["areas"], strict=True):
            truth.append(_annotation(number, one["box"], one["mask"]) | {"area": area, "iscrowd": one["crowd"]})
        ranked = (one for one in answer.ranked if shape == "box" or one.mask)
        found += [_annotation(number, one.box, one.mask) | {"score": one.score} for one in ranked]
    with redirect_stdout(io.StringIO()):
        # Each case stands as an image of one class.
        evaluator = COCOeval(_as_coco(cases, truth), _as_coco(cases, found), "bbox" if shape == "box" else "segm")
        for row in found:
            is_box = shape == "box"
            row["area"] = np.prod(row["bbox"][2:]) if is_box else coco_masks.area(evaluator.cocoDt.annToRLE(row))
        evaluator.evaluate()

    matches: list[list[Matches]] = [[] for _ in cases]
    for entry in filter(None, evaluator.evalImgs):
        notes, hits = cases[entry["image_id"]].notes, entry["dtMatches"] > 0
        # LVIS's rule: where not every instance is labelled, an unmatched detection may be right.
        ignored = entry["dtIgnore"].astype(bool) | (~hits & notes["partial"])
        objects = int(np.count_nonzero(entry["gtIgnore"] == 0))
        matches[entry["image_id"]].append(Matches(notes["name"], objects, np.array(entry["dtScores"]), hits, ignored))
    return matches


def _annotation(image: int, box: Sequence[float], mask: str | None) -> dict[str, Any]:
    x1, y1, x2, y2 = box
    outline = {"segmentation": json.loads(mask)} if mask else {}
    return {"image_id": image, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], **outline}


def _as_coco(cases: Sequence[Case], annotations: list[dict[str, Any]]) -> COCO:
    sizes = (dict(zip(("width", "height"), case.record["size"] or (), strict=True)) for case in cases)
    for number, one in enumerate(annotations, start=1):
        one["id"] = number
    coco = COCO()
    images = [{"id": number, **size} for number, size in enumerate(sizes)]
    coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco


def _mean_ap(key: str, size: int, thresholds: Sequence[int], totals: Totals) -> np.ndarray:
    """Over the classes that have an object; NaN if none has."""
    classes: dict[str, dict[int, Matches]] = {}
    for index in totals.having(key):
        if matches := totals.marks[index][key]:
            classes.setdefault(matches[size].name, {})[index] = matches[size]
    weights = np.ascontiguousarray(totals.weights.T, np.float32)
    summed, counted = np.zeros((2, len(totals.weights)))
    for indexed in (some for some in classes.values() if any(one.objects for one in some.values())):
        images, some = totals.images[list(indexed)], indexed.values()
        objects = np.array([one.objects for one in some]) @ weights[images]
        order = np.argsort(-np.concatenate([one.scores for one in some]), kind="stable")
        images = np.repeat(images, [len(one.scores) for one in some])[order]
        hits = np.hstack([one.hits for one in some])[:, order]
        kept = ~np.hstack([one.ignored for one in some])[:, order]
        for level in thresholds:
            summed += _area(weights[images[kept[level]]], hits[level, kept[level]], objects) / len(thresholds)
        counted += objects > 0
    return np.where(counted, divide(summed, counted), np.nan)


def _area(weights: np.ndarray, hits: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """[resamples]: the mean of the best precision from each of 101 recalls on.

    `weights` [detections, resamples] say how often each detection counts, best first. `hits` is bool [detections].
    """
    right, made = weights[hits].cumsum(0).astype(float), weights.cumsum(0)[hits]
    envelope = np.maximum.accumulate(divide(right, made)[::-1], 0)[::-1]
    reached = np.searchsorted(_COCO.recThrs, divide(right, objects), side="right")
    return (envelope * np.diff(reached, axis=0, prepend=0)).sum(0) / len(_COCO.recThrs)
