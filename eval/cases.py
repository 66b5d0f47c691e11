"""A benchmark's questions. Coordinates are pixels of the displayed image."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

from deixis.data.pointing import drawn_region, point_at
from deixis.data.records import LabelledObject, Pointer, Record, size_of
from deixis.model.errors import DeixisError
from deixis.model.region import Region


@dataclass(eq=False)
class Case:
    id: str  # as published; another split may use it too
    record: Record  # of its image
    text: str  # the phrase or question
    split: str = ""
    objects: list[LabelledObject] = field(default_factory=list)  # that it is about
    references: list[str] = field(default_factory=list)  # right answers
    pointers: list[Pointer] = field(default_factory=list)  # for each <region>; `object` counts in `objects`
    notes: dict[str, Any] = field(default_factory=dict)  # what else its benchmark needs, as JSON values

    def __post_init__(self) -> None:
        # Kept now, since the record's image becomes a path on this machine once it is found.
        self.image = self.record["image"] or ""
        number = self.record["coco_id"]
        self.photograph = self.image if number is None else str(number)

    @property
    def key(self) -> str:
        return f"{self.split}/{self.id}" if self.split else self.id

    def regions(self) -> list[Region]:
        """Clicks and scribbles on an object are drawn at random, but the same on every call."""
        rng = np.random.default_rng(xxhash.xxh3_64_intdigest(self.id.encode()))
        return [
            drawn_region(one)
            if one["object"] is None
            else point_at(self.objects[one["object"]], size_of(self.record), rng, one["kind"])
            for one in self.pointers
        ]


def by_image(cases: Iterable[Case]) -> list[list[Case]]:
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.photograph, []).append(case)
    return list(groups.values())


def by_split(cases: Iterable[Case]) -> dict[str, list[Case]]:
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.split, []).append(case)
    return groups


def require_unique(cases: Sequence[Case]) -> None:
    counts = Counter(case.key for case in cases)
    if twice := next((case for case in reversed(cases) if counts[case.key] > 1), None):
        raise DeixisError(f"{twice.record['origin']}: two questions have the id {twice.key}")


def question_ids(cases: Sequence[Case]) -> dict[Case, str]:
    """The published ids, or `split/id` where those are not unique."""
    unique = len({case.id for case in cases}) == len(cases)
    return {case: case.id if unique else case.key for case in cases}


def in_splits(cases: list[Case], wanted: Sequence[str]) -> list[Case]:
    """A wanted name may be the last word of several: `val` is `refcoco_val` and `refcocog_val`."""
    known, kept = list(by_split(cases)), set()
    for name in map(str.lower, wanted):
        if not (found := [one for one in known if name in (one.lower(), one.lower().rpartition("_")[2])]):
            raise DeixisError(f"no split {name!r}; this data has {', '.join(filter(None, known)) or 'no splits'}")
        kept.update(found)
    return [case for case in cases if case.split in kept] if wanted else cases


def first_images(cases: list[Case], count: int | None) -> list[Case]:
    """Those of a fixed random slice of the images."""
    photographs = dict.fromkeys(case.photograph for case in cases)
    kept = set(sorted(photographs, key=lambda name: hash_json(PurePath(name).name))[:count])
    return [case for case in cases if case.photograph in kept]


def hash_cases(cases: Iterable[Case]) -> str:
    """Of what is asked and what is right, and not of how or where the files were saved."""
    return hash_json(
        [
            hash_json([one.key, PurePath(one.photograph).name, one.record["size"], one.text])
            + hash_json([one.objects, one.references, one.pointers, one.notes])
            for one in cases
        ]
    )


def hash_json(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
