"""Turning a record into training samples. A sample is one conversation, and a task is one kind of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from deixis.data.masks import decode_mask, inner_points
from deixis.data.records import Exchange, LabelledObject, Record
from deixis.model.conversation import (
    CAPTION_PROMPTS,
    GROUNDING_REQUEST,
    Conversation,
    Mention,
    Target,
    Turn,
    describe_turn,
    locate_turn,
)
from deixis.model.markup import write_mark
from deixis.model.region import Region

Task = Literal["caption", "chat", "locate", "absent", "presence", "grounded_caption", "region", "marks"]
TASKS: tuple[Task, ...] = get_args(Task)
PHRASE_TASKS: set[Task] = {"locate", "absent", "presence", "grounded_caption"}

_MAX_MARKS = 6
_MAX_LISTED = 6


@dataclass(frozen=True)
class Sample:
    conversation: Conversation
    marks: Sequence[Region] = ()  # to be numbered on the image


def single_objects(record: Record) -> list[LabelledObject]:
    return [one for one in record["objects"] if not one["crowd"]]


def objects_by_name(record: Record) -> dict[str, list[LabelledObject]]:
    """The names whose every instance is labelled. A crowd hides some, so it rules its name out."""
    crowded = {one["name"] for one in record["objects"] if one["crowd"]}
    named: dict[str, list[LabelledObject]] = {}
    for one in record["objects"]:
        if one["name"] not in crowded:
            named.setdefault(one["name"], []).append(one)
    return named


def absent_names(record: Record, vocabulary: Sequence[str]) -> list[str]:
    present = {one["name"] for one in record["objects"]}
    return [name for name in vocabulary if name not in present]


def count_available(record: Record, vocabularies: Sequence[Sequence[str]]) -> dict[str, int]:
    """How many different samples each task can make of `record`, and how many masks it has."""
    subjects = _subjects(record, () if record["vocabulary"] is None else vocabularies[record["vocabulary"]])
    counts: dict[str, int] = {task: len(subjects[task]) for task in TASKS}
    return counts | {"masks": sum(one["mask"] is not None for one in single_objects(record))}


def _subjects(record: Record, vocabulary: Sequence[str]) -> dict[Task, Sequence[Any]]:
    """What the samples of each task can be about."""
    present, absent, singles = list(objects_by_name(record)), absent_names(record, vocabulary), single_objects(record)
    return {
        "caption": record["captions"],
        "chat": record["chats"],
        "locate": present,
        "absent": absent,
        "presence": [True] * len(present) + [False] * min(len(absent), len(present)),
        "grounded_caption": (record["captions"] or [""]) if present else [],
        "region": singles,
        "marks": range(min(len(singles), _MAX_MARKS)) if len(singles) > 1 else [],
    }


class SampleMaker:
    """The samples of one visit to a record. They depend on the record, `seed` and `epoch` alone."""

    def __init__(
        self, record: Record, vocabulary: Sequence[str], seed: Sequence[int], epoch: int, masks: int, snaps: bool
    ) -> None:
        """At most `masks` targets carry their mask. With `snaps`, half the clicks and boxes go through SAM."""
        self._record, self._vocabulary, self._seed, self._epoch = record, vocabulary, seed, epoch
        self._rng = np.random.default_rng([*seed, epoch, 1])
        self._masks_left, self._snaps = masks, snaps
        self._named = objects_by_name(record)
        width, height = record["size"] or (0, 0)
        self._size = width, height
        self._marked: list[tuple[Region, str]] = []

    def make(self, quotas: Mapping[Task, int]) -> list[Sample]:
        """Up to its quota from each task. Later epochs go on where this one stopped, so all subjects get their turn."""
        samples = []
        for task, subjects in _subjects(self._record, self._vocabulary).items():
            count = min(quotas.get(task, 0), len(subjects))
            order = np.random.default_rng(self._seed).permutation(len(subjects))
            for turn in range(self._epoch * count, (self._epoch + 1) * count):
                conversation = getattr(self, f"_{task}")(subjects[order[turn % len(order)]])
                samples.append(Sample(conversation, [region for region, _ in self._marked] if task == "marks" else ()))
        return samples

    def _caption(self, caption: str) -> Conversation:
        return [Turn([self._pick(CAPTION_PROMPTS)], [caption])]

    def _chat(self, chat: list[Exchange]) -> Conversation:
        return [Turn([exchange["question"]], [exchange["answer"]]) for exchange in chat]

    def _locate(self, name: str) -> Conversation:
        return [locate_turn(name, self._targets(name))]

    def _absent(self, name: str) -> Conversation:
        return [locate_turn(name, [])]

    def _presence(self, is_present: bool) -> Conversation:
        name = self._pick(list(self._named) if is_present else absent_names(self._record, self._vocabulary))
        question = self._pick(["Is there any {} in the image?", "Can you see any {}?", "Where is the {}?"]).format(name)
        if not is_present:
            return [Turn([question + GROUNDING_REQUEST], [f"I see no {name} in this image."])]
        return [Turn([question + GROUNDING_REQUEST], ["I see the ", Mention(name, self._targets(name)), "."])]

    def _grounded_caption(self, caption: str) -> Conversation:
        answer = self._link(caption)
        if len(answer) == 1:
            names = sorted(self._named, key=lambda name: -sum(_area(one) for one in self._named[name]))[:_MAX_LISTED]
            answer = []
            for index, name in enumerate(names):
                joint = "I see the " if index == 0 else " and the " if index == len(names) - 1 else ", the "
                answer += [joint, Mention(name, self._targets(name))]
            answer.append(".")
        return [Turn([self._pick(CAPTION_PROMPTS) + GROUNDING_REQUEST], answer)]

    def _link(self, caption: str) -> list[str | Mention]:
        """Ground the category names that a caption uses, where their number agrees with the labels."""
        # All known names are matched, so that the "dog" of "hot dog" is not taken for one.
        names = {name.lower(): name for name in sorted({*self._vocabulary, *self._named}, key=len, reverse=True)}
        parts: list[str | Mention] = []
        done = 0
        for found in re.finditer(rf"\b({'|'.join(map(re.escape, names))})(e?s)?\b", caption, re.IGNORECASE):
            name = names.get(found[1].lower(), "")
            if name in self._named and (len(self._named[name]) > 1) == bool(found[2]):
                parts += [caption[done : found.start()], Mention(found[0], self._targets(name))]
                done = found.end()
        return [*parts, caption[done:]]

    def _region(self, one: LabelledObject) -> Conversation:
        return [describe_turn(self._point_at(one), one["name"])]

    def _marks(self, index: int) -> Conversation:
        if not self._marked:
            singles = single_objects(self._record)
            chosen = [singles[number] for number in self._rng.permutation(len(singles))[:_MAX_MARKS]]
            self._marked = [(self._shape(one), one["name"]) for one in chosen]
        name = self._marked[index][1]
        if self._rng.random() < 0.5:
            return [Turn([f"What is at {write_mark(index)}?"], [name])]
        cited = [write_mark(number) for number, (_, other) in enumerate(self._marked) if other == name]
        return [Turn([f"Which mark is on the {name}?"], [" and ".join(cited)])]

    def _targets(self, name: str) -> list[Target]:
        targets = []
        for index in self._rng.permutation(len(self._named[name])):
            one = self._named[name][index]
            mask = decode_mask(one["mask"], self._size) if one["mask"] and self._masks_left else None
            self._masks_left -= mask is not None
            x1, y1, x2, y2 = one["box"]
            targets.append(Target((x1, y1, x2, y2), mask))
        return targets

    def _shape(self, one: LabelledObject) -> Region:
        mask = decode_mask(one["mask"], self._size) if one["mask"] else None
        return Region.mask(mask) if mask is not None and mask.any() else Region.box(*one["box"])

    def _point_at(self, one: LabelledObject) -> Region:
        shape, rng = self._shape(one), self._rng
        corners = np.reshape(one["box"], (2, 2))
        extent = corners[1] - corners[0]
        snap = self._snaps and rng.random() < 0.5
        kind = self._pick(["mask", "box", "point", "scribble"] if shape.kind == "mask" else ["box", "box", "point"])
        if kind == "mask":
            return shape
        if kind == "box":
            return Region.box(*(corners + rng.uniform(-0.05, 0.05, (2, 2)) * extent).ravel(), snap=snap)
        if shape.kind == "box":  # only the middle of a box is likely to be the object
            return Region.point(*(corners.mean(0) + rng.uniform(-0.1, 0.1, 2) * extent), snap=snap)
        points = inner_points(shape.data, 5, rng)
        if kind == "point":
            return Region.point(*points[0], snap=snap)
        return Region.scribble(points[points[:, extent.argmax()].argsort()])

    def _pick(self, options: Sequence[str]) -> str:
        return options[int(self._rng.integers(len(options)))]


def _area(one: LabelledObject) -> float:
    x1, y1, x2, y2 = one["box"]
    return (x2 - x1) * (y2 - y1)
