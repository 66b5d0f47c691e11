"""Deixis's own format: one record a row, as JSON lines or Parquet."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features, Value
from pydantic import RootModel

from deixis.data.masks import check_mask
from deixis.data.pointing import drawn_region
from deixis.data.readers.reading import Reading, fit_box
from deixis.data.records import SCHEMA, Exchange, Record, clean, new_chat, new_exchange, new_object, new_record, size_of
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.files import atomic
from deixis.model.markup import REGION

FORMAT_VERSION = 1
VERSION_KEY = "deixis"
FEATURES = Features({VERSION_KEY: Value("int64")} | {key: kind for key, kind in SCHEMA.items() if key != "origin"})
_ROWS_PER_BATCH = 1000
_POINT_COUNTS = {"point": (2,), "box": (4,), "scribble": range(2, 10**6, 2), "mask": (), "any": ()}
_Checked = RootModel[Record]


def read_native(reading: Reading, _content: Any) -> Iterator[Record]:
    for label, row in (
        _parquet_rows(reading.path) if reading.path.suffix.lower() == ".parquet" else reading.json_lines(reading.path)
    ):
        record = None
        with reading.entry(label) as origin:
            record = _read_row(reading, origin, row)
        if record:
            yield record


def check_output(path: Path) -> None:
    if path.suffix not in (".jsonl", ".parquet"):
        raise DeixisError(f"{path}: the name of a native file ends in .jsonl or .parquet")
    if path.exists():
        raise DeixisError(f"{path} already exists; choose another name or remove it")


def write_native(records: Iterable[Record], path: Path) -> int:
    """Streams `records`, with images named relative to the file. Gives their number."""
    check_output(path)
    folder, count = path.resolve().parent, 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal count
        for count, record in enumerate(records, start=1):  # noqa: B007
            image = record["image"]
            image = os.path.relpath(image, folder) if image and Path(image).is_absolute() else image
            yield {
                VERSION_KEY: FORMAT_VERSION,
                **{key: value for key, value in record.items() if key != "origin"},
                "image": image,
            }

    with atomic(path) as draft:
        if path.suffix == ".jsonl":
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows())
        else:
            with pq.ParquetWriter(draft, FEATURES.arrow_schema) as writer:
                pending = rows()
                while batch := list(islice(pending, _ROWS_PER_BATCH)):
                    writer.write_table(pa.Table.from_pylist(batch, writer.schema))
    return count


def _parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        rows = (row for batch in pq.ParquetFile(path).iter_batches(_ROWS_PER_BATCH) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    except pa.ArrowException as error:
        raise DeixisError(f"{path}: not a Parquet file: {error}") from None


def _filled(given: Any, defaults: Any, **nested: Any) -> Any:
    """A missing or null key takes its default, as `datasets` writes null for one that other rows have."""
    if not isinstance(given, dict):
        return given
    if unknown := given.keys() - defaults.keys():
        raise DeixisError(f"unknown key {min(unknown)!r}")
    filled = defaults | {key: value for key, value in given.items() if value is not None}
    return filled | {
        key: [fill(one) for one in filled[key]] for key, fill in nested.items() if isinstance(filled[key], list)
    }


def _fill_turn(turn: Any) -> Any:
    return _filled(
        turn, new_exchange("", []), regions=lambda one: _filled(one, {"kind": "any", "points": [], "object": None})
    )


def _read_row(reading: Reading, origin: str, row: dict[str, Any]) -> Record:
    if (version := row.pop(VERSION_KEY, None)) != FORMAT_VERSION:
        raise DeixisError(
            f'its "{VERSION_KEY}" key gives format version {version}, and this Deixis reads {FORMAT_VERSION}'
        )
    content = _filled(
        row,
        new_record(origin, None),
        objects=lambda one: _filled(one, new_object(None, [])),
        chats=lambda chat: _filled(chat, new_chat([]), turns=_fill_turn),
    )
    record = parse(_Checked, content).root
    turns = [turn for chat in record["chats"] for turn in chat["turns"]]
    placed = bool(record["objects"]) or any(turn["regions"] for turn in turns)
    if record["image"] is None and (placed or record["captions"]):
        raise DeixisError("it has objects, regions or captions, but no image")
    if record["size"] is not None and (len(record["size"]) != 2 or min(record["size"]) < 1):
        raise DeixisError("size is a width and a height")
    located = reading.record(origin, record["image"], record["size"], sized=placed)
    record["image"], record["size"], record["coco_id"] = (
        located["image"],
        located["size"],
        record["coco_id"] or located["coco_id"],
    )
    record["absent"], record["partial"] = ([*filter(None, map(clean, record[key]))] for key in ("absent", "partial"))
    for one in record["objects"]:
        _check_object(one, record)
    for chat in record["chats"]:
        if not chat["turns"]:
            raise DeixisError("a chat has no turns")
        chat["grounded"] |= any(turn["links"] for turn in chat["turns"])
    for turn in turns:
        _check_turn(turn, record)
    return record


def _check_object(one: Any, record: Record) -> None:
    if len(one["box"]) != 4:
        raise DeixisError("a box is x1, y1, x2, y2")
    one["name"] = clean(one["name"] or "") or None
    if one["name"] in record["absent"]:
        raise DeixisError(f"{one['name']!r} is both labelled and absent")
    try:
        shape = one["mask"] and json.loads(one["mask"])
    except ValueError:
        raise DeixisError("a mask is the JSON text of COCO polygons or RLE") from None
    one["box"], one["mask"] = fit_box(one["box"], size_of(record)), check_mask(shape, size_of(record))


def _check_turn(turn: Exchange, record: Record) -> None:
    if not turn["answer"].strip():
        raise DeixisError("a turn has no answer")
    if turn["regions"] and turn["question"].count(REGION) != len(turn["regions"]):
        raise DeixisError(
            f"a question has {turn['question'].count(REGION)} {REGION} for {len(turn['regions'])} regions"
        )
    cited = [index for link in turn["links"] for index in link["objects"]]
    for pointer in turn["regions"]:
        if pointer["object"] is not None and not pointer["points"]:
            cited.append(pointer["object"])
        elif len(pointer["points"]) not in _POINT_COUNTS[pointer["kind"]]:
            raise DeixisError(f"a region of kind {pointer['kind']} cannot have {len(pointer['points'])} coordinates")
        else:
            drawn_region(pointer).bounds(size_of(record))
    if not all(0 <= index < len(record["objects"]) for index in cited):
        raise DeixisError(f"a turn cites an object that is not among the {len(record['objects'])}")
    done = 0
    for link in turn["links"]:
        if not done <= link["start"] < link["end"] <= len(turn["answer"]):
            raise DeixisError("links must lie in their answer, in order and apart")
        done = link["end"]
