"""Open-ended recognition: an image's labels against the nouns of its captions and the names of its objects."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from deixis.data.nouns import image_labels
from deixis.data.records import Record, clean
from deixis.data.sources import read_records
from deixis.eval.answers import Answer
from deixis.eval.benchmark import Benchmark
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.layouts import held_out_sets
from deixis.eval.statistics import Marks, Metric
from deixis.model.errors import DeixisError

_QUESTION = "List the objects in the image, likeliest first, parted by commas."


class Recognition(Benchmark):
    protocol = (
        "The first k labels of each answer (--top-k, 10 unless given), against the common nouns of the image's "
        "captions and the names of its labelled objects. Each figure is worked out for an image, and then averaged."
    )
    takes = ("top_k", "search", "embedder")
    ranked_by = ("f1",)
    metrics = {  # noqa: RUF012
        "recall": Metric("nxtp's: the mean of each reference's highest cosine with a label, by embedding"),
        "precision": Metric("the mean of each label's highest cosine with a reference"),
        "f1": Metric("their harmonic mean"),
        "exact_recall": Metric("share of references that are among the labels, letter for letter"),
        "exact_precision": Metric("share of labels that are among the references"),
        "exact_f1": Metric("their harmonic mean"),
    }

    def read(self, path: Path) -> list[Case]:
        """An image's captions and objects may be in different files."""
        cases: dict[str, Case] = {}
        for labelled in held_out_sets(path, self.images):
            for image, record in labelled.records.items():
                case = Case(image, record, _QUESTION, record["split"] or "")
                case = cases.setdefault(case.photograph, case)
                case.references = sorted({*case.references, *image_labels(record)})
        return [case for case in cases.values() if case.references]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        listed = (filter(None, map(clean, answer.text.lower().replace("\n", ",").split(","))) for answer in answers)
        said = [list(dict.fromkeys(labels))[: self.options.top_k] for labels in listed]
        if any(said):  # all in one call
            graders.embed([text for some in (*said, *(case.references for case in cases)) for text in some])
        marks = []
        for case, labels in zip(cases, said, strict=True):
            if not labels:
                marks.append(dict.fromkeys(self.metrics, 0.0))
                continue
            cosines = (graders.embed(case.references) @ graders.embed(labels).T).clip(0, 1)
            marks.append(_scores("", cosines) | _scores("exact_", np.equal.outer(case.references, labels)))
        return marks


def _scores(prefix: str, likeness: np.ndarray) -> Marks:
    """From [references, labels]."""
    recall, precision = float(likeness.max(1).mean()), float(likeness.max(0).mean())
    f1 = 2 * recall * precision / (recall + precision) if recall else 0.0
    return {f"{prefix}recall": recall, f"{prefix}precision": precision, f"{prefix}f1": f1}


def commonest_labels(paths: Sequence[Path], count: int) -> list[str]:
    """Those that the most training images of `paths` have."""
    records: list[Record] = [
        one for one in read_records(list(paths), find_images=False) if one["split"] in (None, "train")
    ]
    counts = Counter(label for record in records for label in image_labels(record))
    if not counts:
        raise DeixisError(f"{paths[0]}: it has no training image with captions or named objects")
    return [label for label, _ in counts.most_common(count)]
