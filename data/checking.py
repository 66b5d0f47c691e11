"""Counting what a file or folder of labels holds, and listing its bad records."""

from collections import Counter
from pathlib import Path
from typing import Any

from deixis.data.images import opens
from deixis.data.records import Record
from deixis.data.sources import Source, find_labels, merge_records
from deixis.model.errors import DeixisError
from deixis.model.progress import progress_bar


def check_labels(path: Path, images: Path | None = None, classes: Path | None = None) -> dict[str, Any]:
    """With `images`, each photograph is also found, decoded and measured. Bad records are not counted."""
    problems: list[str] = []
    layouts: list[str] = []
    records: list[Record] = []
    found = find_labels(path)
    for labels in found:
        try:
            layout, read = Source(labels, images, classes, find_images=images is not None).read(problems)
            records += read
            layouts.append(layout)
        except DeixisError as error:
            if len(found) == 1:
                raise
            problems.append(str(error))
    records = merge_records(records)
    if images:
        records = [record for record in progress_bar(records, "images", unit="image") if opens(record, problems)]

    objects = [one for record in records for one in record["objects"]]
    chats = [chat for record in records for chat in record["chats"]]
    return {
        "format": ", ".join(dict.fromkeys(layouts)),
        "images": len({record["image"] for record in records} - {None}),
        "objects": len(objects),
        "masks": sum(one["mask"] is not None for one in objects),
        "crowds": sum(one["crowd"] for one in objects),
        "captions": sum(len(record["captions"]) for record in records),
        "descriptions": sum(len(one["descriptions"]) for one in objects),
        "expressions": sum(len(one["expressions"]) for one in objects),
        "conversations": len(chats),
        "grounded_phrases": sum(len(turn["links"]) for chat in chats for turn in chat["turns"]),
        "unanswered_questions": sum(len(record["questions"]) for record in records),
        "model_labelled_images": sum(record["model_labelled"] for record in records),
        "classes": dict(Counter(one["name"] for one in objects if one["name"]).most_common()),
        "problems": list(dict.fromkeys(problems)),
    }
