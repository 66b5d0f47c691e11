"""LLaVA's VQA lines as cases."""

from pathlib import Path

from deixis.data.readers import vqa
from deixis.eval.cases import Case
from deixis.eval.layouts import files_named, json_rows, plain_reading
from deixis.model.config import parse
from deixis.model.conversation import GROUNDING_REQUEST
from deixis.model.errors import DeixisError


def question_files(path: Path) -> list[Path]:
    """One for each folder. Of several, the shortest name is the plain set, and the others are variants of it."""
    files = sorted(files_named(path, r"(?!.*answer).*question.*\.jsonl"), key=lambda file: -len(file.name))
    return sorted({file.parent: file for file in files}.values())


def read_questions(path: Path, split: str | None = None) -> list[Case]:
    """Without a `split`, each question's category is its split.

    A right answer comes from the question's own line, or from the file of answers beside a file of questions.
    """
    reading, cases = plain_reading(path), []
    partner = vqa.partner(path) if "question" in path.stem.lower() and split is None else None
    answers = vqa.read_answers(reading, partner) if partner else {}
    for number, (label, row) in enumerate(json_rows(path)):
        with reading.entry(label) as origin:
            question = parse(vqa.Question, row)
            if not question.image:
                raise DeixisError("it names no image")
            name = str(number if question.question_id is None else question.question_id).strip()
            references = [answer.strip()] if (answer := question.answer or answers.get(name)) else []
            notes = {"grounded": GROUNDING_REQUEST.strip() in question.text}
            record = reading.record(origin, question.image.strip())
            part = str(question.category or "").strip() if split is None else split
            cases.append(Case(name, record, question.plain_text(), part, references=references, notes=notes))
    return cases
