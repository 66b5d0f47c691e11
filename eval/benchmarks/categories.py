"""Each class name of a detection set as a phrase."""

import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from pydantic import RootModel

from deixis.data.readers.reading import Text
from deixis.data.records import box_area, size_of
from deixis.eval.answers import Answer, Row, write_instances
from deixis.eval.average_precision import Shape, ap_metrics, match
from deixis.eval.benchmark import MAX_INSTANCES, Benchmark, ground
from deixis.eval.benchmarks.referring import mark_masks
from deixis.eval.cases import Case, hash_json
from deixis.eval.graders import Graders
from deixis.eval.layouts import LabelledImages, labelled_images
from deixis.eval.metrics import MIN_AREA
from deixis.eval.overlap import HIT_IOU, best_iou, covered_share
from deixis.eval.statistics import Marks, Metric
from deixis.model.config import parse, parse_yaml
from deixis.model.errors import DeixisError
from deixis.model.files import read_text

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel


class Categories(Benchmark):
    protocol = (
        "Each image is asked for every class that it has and every class known to be absent. gIoU and false alarms "
        "count instances over the threshold; AP ranks the image's 100 best as well, and the top box counts whatever "
        "its score. Crowds are ignored, as are unmatched instances of classes that LVIS labels only in part."
    )
    expects = "boxes"
    takes = ("threshold", "absent", "phrases")
    ranked_by = ("giou", "top_box_iou")
    metrics = {  # noqa: RUF012
        "giou": Metric("mean IoU of the union of a present class's instances with that of its masks"),
        "giou_large": Metric("gIoU of classes that cover 1% of their image or more"),
        "giou_large_without_people": Metric("the same without the class person"),
        "top_box_accuracy": Metric("share of present classes whose best box has IoU 0.5 with an instance"),
        "top_box_accuracy_large": Metric("the same for classes that cover 1% or more"),
        "false_alarms": Metric("share of absent classes that get an instance; lower is better"),
        **ap_metrics("box"),
        **ap_metrics("mask"),
    }

    def read(self, path: Path) -> list[Case]:
        labels = labelled_images(path, self.images, "objects")
        phrases, cases = self._phrases(labels), []
        for image, record in labels.records.items():
            places: dict[str, list[int]] = {}
            for place, one in enumerate(record["objects"]):
                places.setdefault(one["name"] or "", []).append(place)
            absent = (name for name in record["absent"] if name in phrases and name not in places)
            places |= {name: [] for name in sorted(absent, key=lambda n: hash_json([image, n]))[: self.options.absent]}
            for name in sorted(places.keys() & phrases.keys()):
                objects = [record["objects"][place] for place in places[name]]
                areas = [_area(labels, image, place) for place in places[name]]
                notes = {"name": name, "areas": areas, "partial": name in record["partial"]}
                number = labels.categories.get(name, {}).get("id", name)
                cases.append(
                    Case(f"{image}_{number}", record, phrases[name], record["split"] or "", objects, notes=notes)
                )
        return cases

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        config, phrases, threshold = model.network.config, [case.text for case in cases], self.options.threshold
        if threshold is None:
            threshold = config.head.threshold if config.style == "seg" else 0
        for_ap = self.options.absent is None and threshold > 0
        lowest = min(threshold, _last_ranked_score(model, image, phrases)) if for_ap else threshold
        found = ground(model, image, phrases, lowest, MAX_INSTANCES)
        rows = [
            {
                "instances": write_instances([one for one in some if one.score >= threshold]),
                "candidates": write_instances([one for one in some if one.score < threshold]),
            }
            for some in found
        ]
        # Only present classes are asked again, so this box stays apart from those that AP ranks.
        again = [index for index, case in enumerate(cases) if case.objects and not found[index]]
        for index, some in zip(again, ground(model, image, [phrases[index] for index in again], 0, 1), strict=True):
            rows[index]["last_resort"] = write_instances(some)
        return rows

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        marks = [_mark(case, answer) for case, answer in zip(cases, answers, strict=True)]
        if self.options.absent is not None:  # AP would miss the false alarms of the classes that were not asked
            return marks
        outlined = [i for i, case in enumerate(cases) if all(one["mask"] for one in case.record["objects"])]
        scored: dict[Shape, Sequence[int]] = {"box": range(len(cases)), "mask": outlined}
        for shape, indices in scored.items():
            matches = match([cases[index] for index in indices], [answers[index] for index in indices], shape)
            for index, some in zip(indices, matches, strict=True):
                marks[index][f"{shape}_matches"] = some
        return marks

    def _phrases(self, labels: LabelledImages) -> dict[str, str]:
        """What is asked for each class that is asked for."""
        names = {name.lower(): name for name in labels.synonyms()}
        if not (path := self.options.phrases):
            return {name: name for name in labels.synonyms()}
        content: Any = parse_yaml(read_text(path), path)
        if isinstance(content, list):
            content = {str(name): name for name in content}
        given = parse(RootModel[dict[Text, Text]], content, path).root
        if unknown := [name for name in given if name.lower() not in names]:
            raise DeixisError(f"{path}: {unknown[0]!r} is not a class of {labels.path}")
        return {names[name.lower()]: phrase for name, phrase in given.items()}


def _last_ranked_score(model: "GroundedModel", image: Image.Image, phrases: list[str]) -> float:
    """That of the image's hundredth best instance. It is found without SAM, which would draw thousands of masks."""
    scores = [one.score for some in model.detect(model.encode(image), phrases, 0) for one in some]
    return min(heapq.nlargest(MAX_INSTANCES, scores), default=0)


def _area(labels: LabelledImages, image: str, place: int) -> float:
    """In pixels, for AP's ranges of sizes. COCO's own figure is taken where there is one."""
    record, given = labels.records[image], labels.annotations.get((image, place), {}).get("area")
    if isinstance(given, int | float):
        return float(given)
    (width, height), one = size_of(record), record["objects"][place]
    return covered_share([one], (width, height)) * width * height if one["mask"] else box_area(one)


def _mark(case: Case, answer: Answer) -> Marks:
    if not case.objects:
        return {"false_alarms": bool(answer.instances or answer.fault)}
    singles = [one for one in case.objects if not one["crowd"]]
    if not singles or case.notes["partial"]:
        return {}
    ranked = answer.ranked or answer.last_resort
    iou = best_iou(ranked[0].box if ranked else None, [one["box"] for one in singles])
    marks = {"top_box_accuracy": iou >= HIT_IOU}
    if all(one["mask"] for one in singles):
        marks["giou"] = mark_masks(case, answer)["giou"]
    if covered_share(singles, size_of(case.record)) >= MIN_AREA:
        marks |= {f"{name}_large": value for name, value in marks.items()}
        if "giou" in marks and case.notes["name"].lower() != "person":
            marks["giou_large_without_people"] = marks["giou"]
    return marks | {"top_box_iou": iou}
