"""ReasonSeg: each photograph lies beside a JSON file of its questions and polygons."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import cv2
import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from deixis.data.images import ImageFinder
from deixis.data.readers.reading import Reading, Text, mask_object, split_of
from deixis.data.records import LabelledObject, size_of
from deixis.eval.answers import Answer, Row, write_instances
from deixis.eval.benchmark import MAX_INSTANCES, Benchmark, ground
from deixis.eval.benchmarks.referring import MASK_METRICS, mark_masks
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.statistics import Marks, Metric, ratio
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.image import Size

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel

_Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]


class _Shape(BaseModel):
    label: str
    points: list[tuple[_Coordinate, _Coordinate]]


class _File(BaseModel):
    text: list[Text] = Field(min_length=1)
    is_sentence: bool
    shapes: list[_Shape]


class ReasonSeg(Benchmark):
    protocol = (
        "LISA's. Each image is asked its first question. The answer is the union of all instances over the threshold, "
        "or else the best one. Pixels of ignore regions count for neither side."
    )
    expects = "masks"
    takes = ("threshold",)
    ranked_by = ("giou",)
    metrics = MASK_METRICS | {
        name: metric
        for length in ("short", "long")
        for name, metric in (
            (f"ciou_{length}", ratio(f"cIoU of {length} questions", f"intersection_{length}", f"union_{length}")),
            (f"giou_{length}", Metric(f"gIoU of {length} questions")),
        )
    }

    def read(self, path: Path) -> list[Case]:
        held_out = [one for one in sorted(path.glob("*/")) if split_of(one.name) in ("validation", "test")]
        cases = []
        for place in held_out or [path]:
            reading = Reading(place, ImageFinder(place, self.images), None, None)
            for file in [place] if place.is_file() else sorted(place.glob("[!.]*.[jJ][sS][oO][nN]")):
                with reading.guard(str(file)) as origin:
                    content = parse(_File, _read_json(file))
                    record = reading.record(origin, reading.any_suffix(file.stem), sized=True)
                    objects, split = _paint(content.shapes, size_of(record)), file.resolve().parent.name
                    notes = {"length": "long" if content.is_sentence else "short"}
                    cases.append(Case(file.stem, record, content.text[0], split, objects, notes=notes))
        return cases

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        found = ground(model, image, [case.text for case in cases], self.options.threshold, MAX_INSTANCES)
        found = [some or ground(model, image, [case.text], 0, 1)[0] for some, case in zip(found, cases, strict=True)]
        return [{"instances": write_instances(some)} for some in found]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        marks = []
        for case, answer in zip(cases, answers, strict=True):
            whole = mark_masks(case, Answer("", answer.instances or answer.candidates[:1], fault=answer.fault))
            marks.append(whole | {f"{name}_{case.notes['length']}": value for name, value in whole.items()})
        return marks


def _read_json(path: Path) -> Any:
    content = path.read_bytes()
    try:
        try:
            return json.loads(content)
        except UnicodeDecodeError:  # some of the published files are in this encoding
            return json.loads(content.decode("cp1252"))
    except ValueError as error:
        raise DeixisError(f"not valid JSON: {error}") from None


def _paint(shapes: list[_Shape], size: Size) -> list[LabelledObject]:
    """The target, and the ignore regions as a crowd. Smaller polygons lie on top, and outlines are inside."""
    layers = []
    for shape in (one for one in shapes if one.points and one.label.lower() != "flag"):
        layer, polygon = np.zeros(size[::-1], np.uint8), [np.array(shape.points).astype(np.int32)]
        cv2.fillPoly(layer, polygon, 1)
        cv2.polylines(layer, polygon, True, 1)
        layers.append((layer.view(bool), "ignore" in shape.label.lower()))
    painted = np.zeros(size[::-1], np.uint8)
    for inside, ignored in sorted(layers, key=lambda pair: np.count_nonzero(pair[0]))[::-1]:
        painted[inside] = 1 + ignored
    masks = {False: painted == 1, True: painted == 2}
    return [mask_object(None, mask) | {"crowd": ignored} for ignored, mask in masks.items() if mask.any()]
