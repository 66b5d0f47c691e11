"""Captions of whole images, from COCO's caption files or Karpathy's splits."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from deixis.data.readers.reading import Text
from deixis.eval.answers import Answer
from deixis.eval.benchmark import Benchmark
from deixis.eval.caption_scores import CaptionScorer
from deixis.eval.cases import Case
from deixis.eval.graders import Graders
from deixis.eval.layouts import labelled_images, plain_reading
from deixis.eval.statistics import Marks
from deixis.model.config import parse
from deixis.model.conversation import CAPTION_PROMPTS
from deixis.model.files import read_json


class _Sentence(BaseModel):
    raw: Text


class _Image(BaseModel):
    filename: Text
    cocoid: int | None = None
    split: str
    sentences: list[_Sentence]


class _Karpathy(BaseModel):
    images: list[_Image]


class Captions(Benchmark):
    protocol = "One freely decoded caption for each image, against all its references, by pycocoevalcap."
    takes = ("instruction", "max_new_tokens", "tokenizer", "beams")
    max_new_tokens = 48
    ranked_by = ("cider",)

    def read(self, path: Path) -> list[Case]:
        self._scorer = CaptionScorer(self.options.tokenizer)
        self.metrics = self._scorer.metrics
        if self.options.tokenizer != "ptb":
            self.protocol += " Words were not split by COCO's tokenizer, so the figures are not the standard ones."
        content = read_json(path) if path.suffix.lower() == ".json" else None
        if isinstance(content, dict) and "images" in content and "annotations" not in content:
            return _read_karpathy(path, parse(_Karpathy, content, path))
        return [
            Case(image, record, CAPTION_PROMPTS[0], record["split"] or "", references=record["captions"])
            for image, record in labelled_images(path, self.images, "captions").records.items()
            if record["captions"]
        ]

    def mark(self, cases: Sequence[Case], answers: Sequence[Answer], graders: Graders) -> list[Marks]:
        return self._scorer.mark([answer.text for answer in answers], [case.references for case in cases])


def _read_karpathy(path: Path, file: _Karpathy) -> list[Case]:
    cases = []
    for image in (one for one in file.images if one.split in ("val", "test") and one.sentences):
        record = plain_reading(path).record(f"{path}: {image.filename}", image.filename)
        name, references = str(image.cocoid or Path(image.filename).stem), [one.raw for one in image.sentences]
        cases.append(Case(name, record, CAPTION_PROMPTS[0], image.split, references=references))
    return cases
