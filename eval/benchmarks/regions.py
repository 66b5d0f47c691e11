"""Saying what a point, box, scribble or mask shows: one of two classes, an open name, or a caption."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from deixis.data.records import LabelledObject, Pointer, Record, size_of
from deixis.data.synthesis.words import indefinite
from deixis.eval.answers import Answer, Row
from deixis.eval.benchmark import Benchmark
from deixis.eval.caption_scores import CaptionScorer
from deixis.eval.cases import Case, hash_json
from deixis.eval.graders import Graders
from deixis.eval.layouts import labelled_images
from deixis.eval.naming import ClassNames
from deixis.eval.overlap import covered_share
from deixis.eval.statistics import Marks, Metric
from deixis.model.conversation import DESCRIBE_QUESTION
from deixis.model.errors import DeixisError
from deixis.model.markup import REGION

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel

_TASKS = ("choice", "naming", "captions")


class Regions(Benchmark):
    protocol = (
        "Each object is given as its box and, if it has a mask, as that mask and as a seeded point and scribble in it. "
        "A choice is between its class and that of the nearest other object, in alternating order. "
        "Names and captions are what `describe` says."
    )
    takes = ("task", "min_area", "max_new_tokens", "tokenizer", "embedder")
    max_new_tokens = 24
    ranked_by = ("cider", "naming_accuracy", "strict_choice_accuracy")
    metrics = {  # noqa: RUF012
        "choice_accuracy": Metric("Ferret's: the answer holds the right name as a substring, so naming both passes"),
        "strict_choice_accuracy": Metric("the answer has a word for the right class and none for the other"),
        "naming_accuracy": Metric("the description has a word for the right class"),
        "strict_naming_accuracy": Metric("the same, and no word for any other class"),
        "embedding_naming_accuracy": Metric("the right class is the nearest to the description by embedding"),
    }

    def read(self, path: Path) -> list[Case]:
        if unknown := set(self.options.task) - set(_TASKS):
            raise DeixisError(f"unknown task {min(unknown)!r}; the tasks are {', '.join(_TASKS)}")
        labels = labelled_images(path, self.images, "objects")
        self._synonyms, records = labels.synonyms(), labels.records
        self._names = ClassNames(self._synonyms)
        described = any(_captions(one) for record in records.values() for one in record["objects"])
        tasks = self.options.task or (["captions"] if described else ["choice", "naming"])
        if "captions" in tasks:
            self._scorer = CaptionScorer(self.options.tokenizer)
            self.metrics = self.metrics | self._scorer.metrics

        cases, several, count = [], len({record["split"] for record in records.values()}) > 1, 0
        for image, record in records.items():
            for place, one in enumerate(record["objects"]):
                small = self.options.min_area and covered_share([one], size_of(record)) < self.options.min_area
                if one["crowd"] or small:
                    continue
                count += 1
                for task, text, references, notes in _questions(record, one, tasks, right_first=count % 2 == 1):
                    for pointer in _pointers(one):
                        split = f"{record['split']}_{pointer['kind']}" if several else pointer["kind"]
                        name, about = f"{image}_{place + 1}_{task}", {"task": task, **notes}
                        cases.append(Case(name, record, text, split, [one], references, [pointer], about))
        return cases

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        choices, others = ([case for case in cases if (case.notes["task"] == "choice") == side] for side in (1, 0))
        texts = dict(zip(choices, (reply.text for reply in self.chat(model, image, choices)), strict=True))
        regions, budget = [case.regions()[0] for case in others], self.options.max_new_tokens or self.max_new_tokens
        texts.update(zip(others, model.describe(image, regions, budget) if others else [], strict=True))
        return [{"text": texts[case]} for case in cases]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        texts = {case: answer.text for case, answer in zip(cases, answers, strict=True)}
        choices, names, captions = ([case for case in cases if case.notes["task"] == task] for task in _TASKS)
        marks = {case: self._mark_choice(case, texts[case]) for case in choices}
        for case, nearest in zip(names, self._names.nearest([texts[case] for case in names], graders), strict=True):
            right = [case.references[0] in classes for classes in self._names.mentions(texts[case])]
            marks[case] = {
                "naming_accuracy": any(right),
                "strict_naming_accuracy": any(right) and all(right),
                "embedding_naming_accuracy": nearest == case.references[0],
            }
        if captions:
            scored = self._scorer.mark([texts[case] for case in captions], [case.references for case in captions])
            marks.update(zip(captions, scored, strict=True))
        return [marks[case] for case in cases]

    def _mark_choice(self, case: Case, text: str) -> Marks:
        name, other, mentions = case.references[0], case.notes["other"], self._names.mentions(text)
        # Ferret's rule drops a clause from any word that starts with "no", and takes a bracketed sense as a name.
        parts = (part.strip() for synonym in self._synonyms[name] for part in re.split("[()]", synonym))
        for start in ("not", "no"):
            text = re.sub(rf"\s+{start}[^.,]*[.,]", "", text)
        chosen = {name if name in classes else other for classes in mentions if classes & {name, other}}
        return {
            "choice_accuracy": any(part in text for part in (name, *parts) if part),
            "strict_choice_accuracy": chosen == {name},
        }


def _captions(one: LabelledObject) -> list[str]:
    return one["descriptions"] + one["expressions"]


def _pointers(one: LabelledObject) -> list[Pointer]:
    box = Pointer(kind="box", points=one["box"], object=None)
    drawn = [Pointer(kind=kind, points=[], object=0) for kind in ("point", "scribble", "mask")]
    return [box, *drawn] if one["mask"] else [box]


def _questions(
    record: Record, one: LabelledObject, tasks: Sequence[str], right_first: bool
) -> Iterator[tuple[str, str, list[str], dict[str, str]]]:
    """Each one's task, text, right answers and notes."""
    name = one["name"]
    if "choice" in tasks and name and (other := _distractor(record, one)):
        first, second = map(indefinite, (name, other) if right_first else (other, name))
        yield "choice", f"Is {REGION} {first} or {second}?", [name], {"other": other}
    if "naming" in tasks and name:
        yield "naming", DESCRIBE_QUESTION, [name], {}
    if "captions" in tasks and _captions(one):
        yield "captions", DESCRIBE_QUESTION, _captions(one), {}


def _distractor(record: Record, one: LabelledObject) -> str | None:
    """The class of the nearest object of another class, or else one that is absent."""
    others = [other for other in record["objects"] if other["name"] not in (None, one["name"])]
    if not others:
        return min(record["absent"], key=lambda name: hash_json([name, one["box"]]), default=None)
    offsets = (np.array([other["box"] for other in others]) - one["box"]).reshape(-1, 2, 2).mean(1)
    return others[np.linalg.norm(offsets, axis=1).argmin()]["name"]
