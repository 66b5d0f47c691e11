"""What training has done to plain chat: the checkpoint's answers beside its base model's."""

from collections.abc import Sequence
from pathlib import Path

from deixis.data.images import list_images
from deixis.data.readers.formats import file_layout
from deixis.data.records import Record, clean
from deixis.data.sources import has_labels
from deixis.eval.answers import Answer
from deixis.eval.benchmark import Benchmark
from deixis.eval.benchmarks.pope import is_right, read_pope
from deixis.eval.benchmarks.questions import question_files, read_questions
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.layouts import labelled_images, plain_reading
from deixis.eval.statistics import Marks, Metric, ratio

# For photographs that come with no questions. No stage trains on these wordings. Captions answer the first.
_GENERAL_QUESTIONS = (
    "In one sentence, what is going on here?",
    "Where was this photograph probably taken?",
    "Which colours stand out in this picture?",
    "What is likely to happen next?",
)


def _with_change(name: str, meaning: str) -> dict[str, Metric]:
    return {
        name: Metric(meaning),
        f"base_{name}": Metric("the same for the base model"),
        f"{name}_change": Metric("the checkpoint's minus the base model's"),
    }


class Retention(Benchmark):
    protocol = "The checkpoint and its base model answer the same questions greedily, with the same preprocessing."
    takes = ("instruction", "max_new_tokens", "embedder", "base_answers")
    max_new_tokens = 64
    needs_base = True
    ranked_by = ("embedding_similarity",)
    metrics = {  # noqa: RUF012
        "same_answer": Metric("share of answers that equal the base model's"),
        "embedding_similarity": Metric("mean cosine of the answer and the base model's"),
        "length_ratio": ratio("words in the answers over words in the base model's", "words", "base_words"),
        **_with_change("accuracy", "share of right answers to yes or no questions, by POPE's rule"),
        **_with_change("reference_similarity", "mean cosine of the answer and the nearest reference answer"),
    }

    def read(self, path: Path) -> list[Case]:
        if path.is_file() and file_layout(path).name == "llava-vqa":
            return read_questions(path)
        if path.is_dir() and not any(path.glob("[aA]nnotations/")):  # a data set's own images come before benchmarks
            cases = [case for file in question_files(path) for case in read_questions(file)] or read_pope(path)
            if cases:
                return cases
        records: dict[str, Record]
        if has_labels(path):
            records = labelled_images(path, self.images, "captions", "objects").records
        else:
            names = [one.relative_to(path).as_posix() for one in list_images(path)]
            records = {name: plain_reading(path).record(str(path), name) for name in names}
        return [
            Case(f"{image}_{number}", record, text, references=record["captions"] if number == 1 else [])
            for image, record in records.items()
            for number, text in enumerate(_GENERAL_QUESTIONS, start=1)
        ]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        texts, bases = [clean(answer.text) for answer in answers], [clean(case.notes["base"]) for case in cases]
        graders.embed([*texts, *bases, *(one for case in cases for one in case.references)])  # in batches
        marks: list[Marks] = []
        for case, text, base, cosine in zip(cases, texts, bases, graders.similarities(texts, bases), strict=True):
            marks.append({"same_answer": bool(text) and text == base, "embedding_similarity": cosine})
            marks[-1] |= {"words": len(text.split()), "base_words": len(base.split())}
            if references := case.references:
                if (label := references[0].lower()) in ("yes", "no"):
                    name, (new, old) = "accuracy", (float(is_right(one, label)) for one in (text, base))
                else:
                    name = "reference_similarity"
                    new, old = (max(graders.similarities([one] * len(references), references)) for one in (text, base))
                marks[-1] |= {name: new, f"base_{name}": old, f"{name}_change": new - old}
        return marks
