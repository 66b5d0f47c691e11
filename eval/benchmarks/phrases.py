"""Flickr30k Entities: finding each phrase of a caption."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from deixis.data.readers.flickr30k import read_flickr30k
from deixis.eval.answers import Answer, Row, write_instances
from deixis.eval.benchmark import Benchmark, ground
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.layouts import plain_reading
from deixis.eval.overlap import HIT_IOU, best_iou
from deixis.eval.statistics import Marks, Metric
from deixis.model.errors import DeixisError
from deixis.model.files import read_text

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel

_RANKS = {"": 1, "_at_5": 5, "_at_10": 10}
_PROTOCOLS = {"recall": "any of its boxes", "merged_recall": "the box around all of its boxes"}


class Phrases(Benchmark):
    protocol = (
        "Every phrase that has a box is asked without its sentence, as often as the captions hold it. "
        "Instances are ranked whatever their score."
    )
    expects = "boxes"
    ranked_by = ("box_iou",)
    metrics = {  # noqa: RUF012
        f"{name}{suffix}": Metric(f"share of phrases with one of the first {rank} boxes at IoU 0.5 with {target}")
        for name, target in _PROTOCOLS.items()
        for suffix, rank in _RANKS.items()
    }

    def read(self, path: Path) -> list[Case]:
        cases = []
        for split, file in _sentence_files(path):
            (record,) = read_flickr30k(plain_reading(file), None)
            if not record["size"]:
                raise DeixisError(f"{file}: its boxes, Annotations/{file.stem}.xml, are missing")
            links = [(turn, link) for chat in record["chats"] for turn in chat["turns"] for link in turn["links"]]
            for number, (turn, link) in enumerate(links, start=1):
                phrase, objects = turn["answer"][link["start"] : link["end"]], record["objects"]
                cases.append(
                    Case(f"{file.stem}_{number}", record, phrase, split, [objects[i] for i in link["objects"]])
                )
        return cases

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        found = ground(model, image, [case.text for case in cases], 0, max(_RANKS.values()))
        return [{"instances": write_instances(some)} for some in found]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        marks: list[Marks] = []
        for case, answer in zip(cases, answers, strict=True):
            boxes = np.array([one["box"] for one in case.objects])
            targets = boxes.tolist(), [[*boxes[:, :2].min(0), *boxes[:, 2:].max(0)]]
            marks.append({})
            for name, target in zip(_PROTOCOLS, targets, strict=True):
                ious = [best_iou(one.box, target) for one in answer.ranked[: max(_RANKS.values())]] or [0]
                marks[-1] |= {f"{name}{suffix}": max(ious[:rank]) >= HIT_IOU for suffix, rank in _RANKS.items()}
                marks[-1].setdefault("box_iou", ious[0])
        return marks


def _sentence_files(path: Path) -> list[tuple[str, Path]]:
    """With their splits: those that `val.txt` and `test.txt` list, or without those all of them."""
    if path.is_file() and path.resolve().parent.name.lower() == "sentences":
        return [("", path.resolve())]
    root = path.resolve().parent if path.is_file() or path.resolve().name.lower() == "sentences" else path
    children = {child.name.lower(): child for child in root.iterdir()}
    if "sentences" not in children:
        raise DeixisError(f"{path}: not Flickr30k Entities, as there is no Sentences folder")
    lists = [path] if path.is_file() else [children[name] for name in ("val.txt", "test.txt") if name in children]
    folder = children["sentences"]
    listed = [(one.stem.lower(), folder / f"{name}.txt") for one in lists for name in read_text(one).split()]
    return listed if lists else [("", file) for file in sorted(folder.glob("[!.]*.txt"))]
