"""Whether a model looks at a thing while it names it."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from deixis.data.records import size_of
from deixis.eval.answers import Answer, Row
from deixis.eval.benchmark import Benchmark
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.layouts import labelled_images
from deixis.eval.naming import ClassNames
from deixis.eval.statistics import Marks, ratio
from deixis.model.conversation import CAPTION_PROMPTS
from deixis.model.image import Size
from deixis.model.results import Reply

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel


def peaks_row(reply: Reply, size: Size) -> Row:
    """Each word as an instance, whose box is the one point where it looked most."""
    words = [{"phrase": one.word, "box": one.peak(size) * 2} for one in reply.attention]
    return {"text": reply.text, "instances": words}


class Looking(Benchmark):
    protocol = (
        "The model captions each image freely. A noun counts if it names a class that is labelled in the image, "
        "and hits if the middle of the strongest cell of its first word's attention lies in a box of that class."
    )
    expects = "boxes"
    takes = ("max_new_tokens", "beams")
    max_new_tokens = 48
    ranked_by = ("share",)
    metrics = {  # noqa: RUF012
        "peak_in_box": ratio("share of nouns whose attention peaks in their object's box", "peaks", "nouns"),
        "centre_in_box": ratio("the same for the image's centre, in the peak's place", "centres", "nouns"),
        "peak_in_box_without_people": ratio("the first, for other classes", "other_peaks", "other_nouns"),
        "centre_in_box_without_people": ratio("the second, for other classes", "other_centres", "other_nouns"),
    }

    def read(self, path: Path) -> list[Case]:
        labels = labelled_images(path, self.images, "objects")
        self._names = ClassNames(labels.synonyms())
        return [
            Case(image, record, CAPTION_PROMPTS[0], record["split"] or "", record["objects"])
            for image, record in labels.records.items()
            if record["objects"]
        ]

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        budget = self.options.max_new_tokens or self.max_new_tokens
        return [
            peaks_row(model.chat(image, one.text, max_new_tokens=budget, explain=True), image.size) for one in cases
        ]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        return [self._mark(case, answer) for case, answer in zip(cases, answers, strict=True)]

    def _mark(self, case: Case, answer: Answer) -> Marks:
        marks: Marks = {prefix + name: 0 for prefix in ("", "other_") for name in ("nouns", "peaks", "centres")}
        words, (width, height) = [one.phrase.lower() for one in answer.instances], size_of(case.record)
        ends = list(accumulate(len(word) + 1 for word in words))
        for start, classes in self._names.places(" ".join(words)):
            if boxes := [one["box"] for one in case.objects if one["name"] in classes]:
                peak = answer.instances[sum(end <= start for end in ends)].box[:2]
                for prefix in [""] if "person" in classes else ["", "other_"]:
                    marks[f"{prefix}nouns"] += 1
                    for name, (x, y) in (("peaks", peak), ("centres", (width / 2, height / 2))):
                        marks[prefix + name] += any(x1 <= x <= x2 and y1 <= y <= y2 for x1, y1, x2, y2 in boxes)
        return marks | ({"share": marks["peaks"] / marks["nouns"]} if marks["nouns"] else {})
