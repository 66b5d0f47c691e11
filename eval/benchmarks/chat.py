"""LLaVA-Bench and Ferret-Bench: a judge rates each answer beside a reference answer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from deixis.data.readers import vqa
from deixis.data.readers.reading import fit_box
from deixis.data.records import Pointer
from deixis.eval import rating
from deixis.eval.answers import WRITTEN_BOX, Answer, Row, written_shares
from deixis.eval.benchmark import Benchmark
from deixis.eval.benchmarks.questions import question_files, read_questions
from deixis.eval.cases import Case
from deixis.eval.graders import JUDGE_OPTIONS, Graders
from deixis.eval.layouts import json_rows
from deixis.eval.statistics import Marks, Metric
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.image import Size
from deixis.model.markup import LEARNED_TOKENS, REGION
from deixis.model.results import Reply

if TYPE_CHECKING:
    from deixis.model.grounded import GroundedModel

_WITH_BOXES = "ground_conv"  # the one category whose answers are rated on their coordinates


class LlavaBench(Benchmark):
    protocol = (
        "A judge reads a text description of the image, the question, the reference answer and then the model's, "
        "with its markup removed, and rates both from 1 to 10. Scores of different judges or rules do not compare."
    )
    takes = ("instruction", "max_new_tokens", "embedder", "rules", *JUDGE_OPTIONS)
    max_new_tokens = 512
    ranked_by = ("rating", "embedding_similarity")
    metrics = rating.METRICS | {"embedding_similarity": Metric("mean cosine of the answer and the reference")}

    def read(self, path: Path) -> list[Case]:
        cases = []
        for file in question_files(path):
            contexts = _read_contexts(file)
            for case in read_questions(file):
                case.notes["context"] = contexts.get(case.image)
                if not case.references:
                    raise DeixisError(f"{case.record['origin']}: no file of answers beside it has its reference answer")
                if self.options.judge and not case.notes["context"]:
                    raise DeixisError(f"{case.record['origin']}: no context file beside it describes {case.image}")
                cases.append(case)
        self._rules = rating.read_rules(self.options.rules, {case.split for case in cases})
        return cases

    def ask(self, model: "GroundedModel", image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        texts: dict[Case, str] = {}
        for grounded in (False, True):
            some = [case for case in cases if (case.notes["grounded"] or case.split == _WITH_BOXES) == grounded]
            replies = self.chat(model, image, [self._as_asked(case, image.size) for case in some], grounded)
            texts.update(zip(some, (_with_boxes(reply, image.size) for reply in replies), strict=True))
        return [{"text": texts[case]} for case in cases]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        similarities = graders.similarities(
            [_plain(answer.text, False) for answer in answers], [_plain(case.references[0], False) for case in cases]
        )
        marks: list[Marks] = [{"embedding_similarity": one} for one in similarities]
        if self.options.judge:
            texts = [_plain(answer.text, cases[0].split == _WITH_BOXES) for answer in answers]
            for one, rated in zip(marks, rating.rate(cases, texts, self._rules, graders), strict=True):
                one |= rated
        return marks

    def _as_asked(self, case: Case, size: Size) -> Case:
        return case


class FerretBench(LlavaBench):
    protocol = (
        f"{LlavaBench.protocol} A question's boxes are given as regions. "
        f"Answers in {_WITH_BOXES} keep their boxes, as shares of the image."
    )

    def _as_asked(self, case: Case, size: Size) -> Case:
        pieces = vqa.RELATIVE_BOX.split(case.text)
        boxes = [fit_box(written_shares(numbers) * (size * 2), size) for numbers in pieces[1::2]]
        pointers = [Pointer(kind="box", points=box, object=None) for box in boxes]
        return replace(case, text=f" {REGION}".join(pieces[::2]), pointers=pointers)


def _read_contexts(questions: Path) -> dict[str, str]:
    """What the judge is told of each image."""
    names = ("context*.jsonl", "caps_boxes*.jsonl")
    path = next((path for name in names for path in sorted(questions.parent.glob(name))), None)
    contexts = {}
    for label, row in json_rows(path) if path else ():
        text: Any = row.get("text") or row.get("caption")
        if "instances" in row:
            context = parse(vqa.Context, row, f"{path}: {label}")
            text = [*context.captions, "", *(f"{one.category}: {list(one.bbox)}" for one in context.instances)]
        contexts[str(row.get("image")).strip()] = "\n".join(map(str, text)) if isinstance(text, list) else text
    return contexts


def _write_box(shares: Sequence[float]) -> str:
    return f" [{', '.join(f'{share:.3f}' for share in shares)}]"


def _with_boxes(reply: Reply, size: Size) -> str:
    """Each phrase with its boxes after it, as the reference answers have them."""
    text = reply.text
    for grounding in reversed(reply.groundings):
        boxes = ([value / side for value, side in zip(one.box, size * 2, strict=True)] for one in grounding.instances)
        text = text[: grounding.span[1]] + "".join(map(_write_box, boxes)) + text[grounding.span[1] :]
    return text


def _plain(text: str, keep_boxes: bool) -> str:
    for token in LEARNED_TOKENS:
        text = text.replace(f" {token}", "").replace(token, "")
    return WRITTEN_BOX.sub(lambda box: _write_box(written_shares(box[1]).tolist()) * keep_boxes, text).strip()
