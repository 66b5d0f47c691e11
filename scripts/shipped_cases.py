"""The files behind the shipped checkpoint's figures: `python -m deixis.scripts.shipped_cases ANNOTATIONS OUT`."""

import sys
from pathlib import Path

from deixis.data.readers.native import write_native
from deixis.data.sources import read_records
from deixis.data.synthesis.expressions import unique_expressions
from deixis.model.files import read_json, write_json

# Each has at least eight validation cases.
HELD_OUT = ("bed", "bottle", "bowl", "dog", "handbag", "laptop", "oven", "potted plant", "refrigerator", "tv")
# For the commonest validation classes. No training phrase equals one of these.
PARAPHRASES = {
    "person": "human being",
    "dining table": "furniture to eat at",
    "chair": "a thing to sit on",
    "bowl": "deep round dish",
    "cup": "something to drink coffee from",
    "bottle": "container with a narrow neck",
    "car": "automobile",
    "potted plant": "houseplant in a container",
    "refrigerator": "icebox",
    "oven": "kitchen range",
    "handbag": "pocketbook",
    "book": "something to read",
    "tv": "telly",
    "dog": "canine",
    "laptop": "portable computer",
    "bed": "a place to sleep",
    "bus": "motor coach",
    "wine glass": "stemware",
    "truck": "lorry",
    "sink": "washbasin",
    "couch": "settee",
    "keyboard": "something to type on",
    "teddy bear": "cuddly toy",
    "donut": "ring-shaped pastry",
}


def write_cases(annotations: Path, out: Path) -> None:
    write_json(out / "paraphrases.json", PARAPHRASES)
    write_json(out / "paraphrased.json", list(PARAPHRASES))
    write_json(out / "held_out.json", HELD_OUT)

    coco = read_json(annotations / "instances_train.json")
    kept = {one["id"]: one for one in coco["categories"] if one["name"] not in HELD_OUT}
    objects = [one for one in coco["annotations"] if one["category_id"] in kept]
    write_json(out / "train_without_held_out.json", coco | {"categories": [*kept.values()], "annotations": objects})

    records = list(read_records([annotations / "instances_val.json"]))
    for record in records:
        for index, texts in unique_expressions(record).items():
            one = record["objects"][index]
            one["expressions"] = [text for text in texts if text != f"the {one['name']}"]
    write_native(records, out / "rivals.jsonl")


if __name__ == "__main__":
    write_cases(*map(Path, sys.argv[1:]))
