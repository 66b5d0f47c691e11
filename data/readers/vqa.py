"""JSON lines of questions and answers: LLaVA's VQA files, LLaVA-Bench, Ferret-Bench and POPE."""

import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

from deixis.data.readers.inline_boxes import read_inline_boxes
from deixis.data.readers.reading import Reading, Text, fit_box, mark_absent
from deixis.data.records import Record, clean, new_chat, new_object, size_of
from deixis.model.config import parse
from deixis.model.conversation import GROUNDING_REQUEST
from deixis.model.errors import DeixisError

_SHARE = r"\s*[01]\.\d+\s*"
RELATIVE_BOX = re.compile(rf"\s*\[({_SHARE},{_SHARE},{_SHARE},{_SHARE})\]")


class Question(BaseModel):
    question_id: int | str | None = None
    image: str | None = None
    text: Annotated[str, Field(pattern=r"\S")] = Field(validation_alias=AliasChoices("text", "instruction"))
    answer: str | None = Field(default=None, validation_alias=AliasChoices("output", "label", "answer"))
    category: Any = Field(default=None, validation_alias=AliasChoices("category", "type"))

    def plain_text(self) -> str:
        """Without the marks that ask for grounding and that place the image."""
        return _clean_lines(self.text).replace(GROUNDING_REQUEST.strip(), "").replace("<image>", "").strip()


class Answer(BaseModel):
    question_id: int | str
    text: str


class _Instance(BaseModel):
    category: Text
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class Context(BaseModel):
    image: Text
    captions: list[Text]
    instances: list[_Instance]


def partner(path: Path) -> Path | None:
    """The answers to a file of questions, or the reverse. Both hold `text`, so only their names tell them apart."""
    for own, other in (("question", "answer"), ("answer", "question")):
        if own in path.stem.lower():
            found = sorted(one for one in path.parent.glob("*.jsonl") if other in one.stem.lower() and one != path)
            twin = path.with_name(path.name.lower().replace(own, other))
            if len(found) > 1 and twin not in found and own == "question":
                raise DeixisError(f"{path}: {len(found)} files beside it could hold its answers; name one {twin.name}")
            return twin if twin in found else next(iter(found), None)
    return None


def read_answers(reading: Reading, path: Path) -> dict[str, str]:
    answers = {}
    for label, line in reading.json_lines(path):
        with reading.entry(label, path):
            answer = parse(Answer, line)
            answers[str(answer.question_id)] = _clean_lines(answer.text)
    return answers


def read_vqa(reading: Reading, _content: Any) -> list[Record]:
    questions, answers_path = reading.path, partner(reading.path)
    if "answer" in questions.stem.lower() and "question" not in questions.stem.lower():
        if answers_path is None:
            raise DeixisError(f"{questions}: these are answers, and no file of questions lies beside them")
        questions, answers_path = answers_path, questions
    answers = read_answers(reading, answers_path) if answers_path else {}
    records: dict[str, Record] = {}
    for label, line in reading.json_lines(questions):
        with reading.entry(label, questions) as origin:
            question = parse(Question, line)
            text = question.plain_text()
            answer, key = question.answer or answers.get(str(question.question_id)), question.image or origin
            record = records[key] = records.get(key) or reading.record(origin, question.image)
            if not answer:
                record["questions"].append(text)
                continue
            if question.image and RELATIVE_BOX.search(text + answer):
                record["size"] = record["size"] or reading.record(origin, question.image, sized=True)["size"]
            record["chats"].append(new_chat([read_inline_boxes(record, _split(text, record), _split(answer, record))]))
    return list(records.values())


def read_captions_and_boxes(reading: Reading, _content: Any) -> list[Record]:
    """LLaVA-Bench's context for its judge."""
    records = []
    for label, line in reading.json_lines(reading.path):
        with reading.entry(label) as origin:
            context = parse(Context, line)
            record = reading.record(origin, context.image, sized=True)
            record["captions"] = [clean(caption) for caption in context.captions]
            record["objects"] = [new_object(one.category, _in_pixels(one.bbox, record)) for one in context.instances]
            records.append(record)
    return mark_absent(records)


def _clean_lines(text: str) -> str:
    return "\n".join(map(clean, text.strip().splitlines()))


def _split(text: str, record: Record) -> list[Any]:
    pieces: list[Any] = RELATIVE_BOX.split(text) if record["size"] else [text]
    pieces[1::2] = [_in_pixels(piece.split(","), record) for piece in pieces[1::2]]
    return pieces


def _in_pixels(shares: Any, record: Record) -> list[float]:
    return fit_box(np.array(shares, float) * (size_of(record) * 2), size_of(record))
