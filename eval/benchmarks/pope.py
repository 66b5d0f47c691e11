"""POPE: whether a model says that absent objects are there."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from deixis.eval.answers import Answer, Row
from deixis.eval.benchmark import Benchmark, ground
from deixis.eval.benchmarks.questions import read_questions
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.layouts import files_named
from deixis.eval.statistics import Marks, Metric, f1, ratio
from deixis.model.errors import DeixisError

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel

_SPLITS = "random|popular|adversarial"
_OBJECT = re.compile(r"is there (?:an? |any )?(.+) in the \w+\s*\??", re.IGNORECASE)
_PRECISION = ratio("share of yes answers that are right", "right_yes", "yes_ratio")
_RECALL = ratio("share of present objects that get a yes", "right_yes", "present")


def says_yes(text: str) -> bool:
    """The published rule: anything is a yes unless its first sentence has one of three words."""
    return {"No", "no", "not"}.isdisjoint(text.partition(".")[0].replace(",", "").split(" "))


def clear_answer(text: str) -> str | None:
    """`yes` or `no`, if the first sentence says one of them and not both."""
    sentence = re.split(r"[.!?\n]", text.lower().replace("\u2019", "'"))[0]
    no = re.search(r"\b(no|not|none|cannot)\b|n't\b", sentence)
    yes = re.search(r"\byes\b", sentence) or (not no and re.search(r"\bthere(?: is| are|'s)\b", sentence))
    return None if bool(yes) == bool(no) else "yes" if yes else "no"


def is_right(text: str, label: str) -> bool:
    return bool(text) and says_yes(text) == (label == "yes")


def read_pope(path: Path) -> list[Case]:
    files = files_named(path, rf"(?!.*(answer|predict)).*(pope|{_SPLITS}).*\.jsonl?")
    splits = [found[0] if (found := re.search(_SPLITS, file.stem.lower())) else "" for file in files]
    splits = splits if len(set(splits)) == len(files) else [file.stem for file in files]
    cases = [case for file, split in zip(files, splits, strict=True) for case in read_questions(file, split)]
    for case in cases:
        case.references = [label.lower() for label in case.references]
        if case.references not in (["yes"], ["no"]):
            raise DeixisError(f"{case.record['origin']}: its label is not yes or no")
    return cases


class Pope(Benchmark):
    protocol = (
        "An answer is no if its first sentence has the word No, no or not, and otherwise yes. Yes is the positive "
        "class. An empty or missing answer is wrong. The figures of all splits together are pooled."
    )
    takes = ("instruction", "max_new_tokens", "by_grounding", "threshold")
    max_new_tokens = 32
    ranked_by = ("accuracy",)
    metrics = {  # noqa: RUF012
        "accuracy": Metric("share of right answers"),
        "precision": _PRECISION,
        "recall": _RECALL,
        "f1": f1("their harmonic mean", _PRECISION, _RECALL),
        "yes_ratio": Metric("share of answers that are yes"),
        "specificity": Metric("share of absent objects that get a no"),
        "published_accuracy": Metric("accuracy by the published scorer, which takes an empty answer for a yes"),
        "strict_accuracy": Metric("accuracy when an answer that is not clearly yes or no is wrong"),
        "unclear": Metric("share of answers that are not clearly yes or no; lower is better"),
    }

    def read(self, path: Path) -> list[Case]:
        if self.options.threshold is not None and not self.options.by_grounding:
            raise DeixisError("pope takes --threshold only with --by-grounding")
        cases = read_pope(path)
        if self.options.by_grounding:
            self.protocol = f"Each object is asked of `ground`, and any instance is a yes. {self.protocol}"
            if odd := next((case for case in cases if not _OBJECT.fullmatch(case.text)), None):
                raise DeixisError(f"{odd.record['origin']}: no object to ground can be told from {odd.text!r}")
        return cases

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        if not self.options.by_grounding:
            return super().ask(model, image, cases)
        found = ground(model, image, [_OBJECT.sub(r"\1", case.text) for case in cases], self.options.threshold, 1)
        return [{"text": "Yes" if some else "No"} for some in found]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        marks = []
        for case, answer in zip(cases, answers, strict=True):
            (label,), text = case.references, answer.text
            right, present = is_right(text, label), label == "yes"
            one = {
                "accuracy": right,
                "present": present,
                "right_yes": right and present,
                "yes_ratio": bool(text) and says_yes(text),
                "published_accuracy": answer.fault != "missing" and says_yes(text) == present,
                "strict_accuracy": clear_answer(text) == label,
                "unclear": clear_answer(text) is None,
            }
            marks.append(one if present else one | {"specificity": right})
        return marks
