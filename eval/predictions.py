"""Files that other programs exchange with a benchmark: its questions out, and their answers in."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from deixis.data.masks import encode_mask
from deixis.data.records import clean
from deixis.eval.answers import Row
from deixis.eval.cases import Case, by_split
from deixis.eval.layouts import json_rows
from deixis.model.errors import DeixisError, blame
from deixis.model.files import write_text
from deixis.model.region import Region


def write_questions(path: Path, ids: Mapping[Case, str]) -> None:
    """LLaVA's VQA lines, with `regions` where a question has them."""
    if path.exists():
        raise DeixisError(f"{path} already exists; choose another name or remove it")
    rows = []
    for case, name in ids.items():
        row: Row = {"question_id": name, "image": case.image, "text": case.text, "category": case.split}
        rows.append(row | ({"regions": [_region(one) for one in case.regions()]} if case.pointers else {}))
    _write_lines(path, rows)


def write_answers(path: Path, ids: Mapping[Case, str], rows: dict[str, Row]) -> None:
    """A file that `read_predictions` takes."""
    _write_lines(path, ({"question_id": name, "prompt": case.text, **rows[case.key]} for case, name in ids.items()))


def read_predictions(paths: Sequence[Path], cases: Sequence[Case]) -> tuple[dict[str, Row], int]:
    """Each answered case's row by its key, and how many rows answer none of `cases`."""
    index, rows, unmatched = _Index(cases), dict[str, Row](), 0
    for path in paths:
        for label, row in _rows(path, cases):
            with blame(f"{path}: {label}"):
                if (case := index.find(row, path)) is None:
                    unmatched += 1
                elif rows.setdefault(case.key, row) != row:
                    raise DeixisError(f"question {case.key} has two different answers")
    if unmatched and not rows:
        raise DeixisError(f"{paths[0]}: none of its answers has the id of a question, such as {cases[0].id}")
    return rows, unmatched


class _Index:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._splits, self._texts = set(by_split(cases)), {_first_line(case.text) for case in cases}
        self._named: dict[str, list[Case]] = {}
        for case in cases:
            for name in {case.id, case.key}:
                self._named.setdefault(name, []).append(case)

    def find(self, row: Row, path: Path) -> Case | None:
        name = next((row[key] for key in ("question_id", "image_id", "sent_id", "id") if key in row), None)
        if name is None:
            raise DeixisError("it has no question_id")
        found = self._named.get(_id(name), [])
        if split := row.get("split") or (str(row.get("category")) in self._splits and row["category"]):
            found = [case for case in found if case.split.lower() in ("", str(split).lower())]
        if len(found) > 1:
            # The file's own name is asked first, and then its folder's.
            hinted = ([one for one in found if one.split.lower() in part.lower()] for part in path.parts[:-3:-1])
            splits, found = [case.split for case in found], next(filter(None, hinted), found)
            if len(found) > 1:
                raise DeixisError(
                    f"question {name} is in {' and '.join(splits)}; "
                    "give each answer a `split`, put the split in its file's name, or choose one with --split"
                )
        # POPE's three files number different questions alike, so the wrong file would match without this.
        prompt = _first_line(str(row.get("prompt")))
        if found and prompt in self._texts and prompt != _first_line(found[0].text):
            raise DeixisError(f"it answers {row['prompt']!r:.80}, but question {name} is {found[0].text!r:.80}")
        return next(iter(found), None)


def _rows(path: Path, cases: Sequence[Case]) -> list[tuple[str, Row]]:
    rows = list(json_rows(path))
    if not all(row.keys() >= {"image_id", "category_id"} and "question_id" not in row for _, row in rows):
        return rows
    found: dict[str, list[Row]] = {}
    for _, row in rows:
        found.setdefault(f"{_id(row['image_id'])}_{_id(row['category_id'])}", []).append(row)
    # COCO's results list only what was found, so a class with no row was answered with none.
    if found.keys() & {case.id for case in cases}:
        found = {case.id: [] for case in cases} | found
    return [(f"image and category {name}", {"question_id": name, "instances": some}) for name, some in found.items()]


def _id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _first_line(text: str) -> str:
    return clean(text.strip().partition("\n")[0]).lower()


def _region(region: Region) -> Row:
    shape = json.loads(encode_mask(region.data)) if region.kind == "mask" else region.data.ravel().tolist()
    return {region.kind: shape}


def _write_lines(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
