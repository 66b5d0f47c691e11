"""RefCOCO, RefCOCO+, RefCOCOg and gRefCOCO."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from PIL import Image

from deixis.data.records import size_of
from deixis.eval.answers import Answer, Expected, Row, write_instances
from deixis.eval.benchmark import MAX_INSTANCES, Benchmark, ground
from deixis.eval.benchmarks.expressions import read_expressions
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.overlap import HIT_IOU, best_iou, mask_overlap
from deixis.eval.statistics import Marks, Metric, ratio
from deixis.model.errors import DeixisError

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel

MASK_METRICS = {
    "ciou": ratio("summed mask intersections over summed unions", "intersection", "union"),
    "giou": Metric("mean mask IoU"),
}


def mark_masks(case: Case, answer: Answer, most: int | None = None) -> Marks:
    """The union of the `most` best instances against that of the case's objects. Two empty masks agree."""
    shared, either = mask_overlap([one.mask for one in answer.instances[:most]], case.objects, size_of(case.record))
    return {"intersection": shared, "union": either, "giou": shared / either if either else not answer.fault}


def _outlined(cases: list[Case]) -> list[Case]:
    if bare := next((case for case in cases if not all(one["mask"] for one in case.objects)), None):
        raise DeixisError(
            f"{bare.record['origin']}: the object of {bare.text!r} has no mask. Rows of boxes take their masks "
            "from an instances.json in their folder or the one above; `rec` needs none"
        )
    return cases


class Comprehension(Benchmark):
    protocol = "Every sentence is asked alone. The best instance is taken, whatever its score."
    expects: ClassVar[Expected] = "boxes"
    ranked_by = ("box_iou",)
    metrics = {  # noqa: RUF012
        "accuracy": Metric("share of sentences whose box has IoU 0.5 or more with the target's"),
        "box_iou": Metric("mean box IoU"),
        "largest_object_accuracy": Metric("a baseline's accuracy: always the largest object of the target's class"),
    }

    def read(self, path: Path) -> list[Case]:
        return read_expressions(path, self.images)

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        return [{"instances": write_instances(one)} for one in ground(model, image, [c.text for c in cases], 0, 1)]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        marks: list[Marks] = []
        for case, answer in zip(cases, answers, strict=True):
            target = [case.objects[0]["box"]]
            iou = best_iou(answer.instances[0].box if answer.instances else None, target)
            marks.append({"accuracy": iou >= HIT_IOU, "box_iou": iou})
            if "largest" in case.notes:
                marks[-1]["largest_object_accuracy"] = best_iou(case.notes["largest"], target) >= HIT_IOU
        return marks


class Segmentation(Comprehension):
    protocol = f"{Comprehension.protocol} Masks are compared at the image's own size."
    expects = "masks"
    ranked_by = ("giou",)
    metrics = MASK_METRICS | Comprehension.metrics

    def read(self, path: Path) -> list[Case]:
        return _outlined(super().read(path))

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        marked = zip(super().mark(cases, answers, graders), cases, answers, strict=True)
        return [boxes | mark_masks(case, answer, 1) for boxes, case, answer in marked]


class Generalized(Benchmark):
    protocol = (
        "gRefCOCO's. The answer is the union of all instances over the threshold, and no instance means no target. "
        "Where there is no target, saying so has IoU 1, and any instance has IoU 0 and adds its pixels to the union."
    )
    expects = "masks"
    takes = ("threshold",)
    ranked_by = ("giou",)
    metrics = MASK_METRICS | {
        "no_target_accuracy": Metric("N-acc: share of sentences with no target that get no instance"),
        "target_accuracy": Metric("T-acc: share of sentences with a target that get an instance"),
        **{f"precision_{n}": Metric(f"share of sentences with a target at IoU 0.{n // 10}") for n in (70, 80, 90)},
    }

    def read(self, path: Path) -> list[Case]:
        return _outlined(read_expressions(path, self.images, generalized=True))

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        found = ground(model, image, [case.text for case in cases], self.options.threshold, MAX_INSTANCES)
        return [{"instances": write_instances(one)} for one in found]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        marks = [mark_masks(case, answer) for case, answer in zip(cases, answers, strict=True)]
        for one, case, answer in zip(marks, cases, answers, strict=True):
            if case.notes.get("no_target"):
                one["giou"] = one["no_target_accuracy"] = not (answer.instances or answer.fault)
            else:
                one["giou"] *= bool(one["union"])
                one["target_accuracy"] = bool(answer.instances)
                one |= {f"precision_{n}": one["giou"] >= n / 100 for n in (70, 80, 90)}
        return marks
