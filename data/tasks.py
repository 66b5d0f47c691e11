"""Turning a record into training samples. A sample is one conversation, and a task is one kind of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image, ImageOps

from deixis.data.masks import decode_mask
from deixis.data.mirroring import mirror
from deixis.data.pointing import drawn_region, point_at, whole_shape
from deixis.data.records import (
    Chat,
    Exchange,
    Pointer,
    Record,
    box_area,
    objects_by_name,
    shared_area,
    single_objects,
    size_of,
)
from deixis.data.synthesis import instructions, robustness
from deixis.data.synthesis.words import pick
from deixis.model.conversation import (
    CAPTION_PROMPTS,
    GROUNDING_REQUEST,
    Conversation,
    Mention,
    Target,
    Turn,
    describe_turn,
    fill_placeholders,
    locate_turn,
)
from deixis.model.drawing import draw_marks
from deixis.model.markup import write_mark
from deixis.model.region import Region
from deixis.model.tiling import Window, side_for, tile_sides

Task = Literal[
    "caption",
    "chat",
    "grounded_chat",
    "region_chat",
    "locate",
    "absent",
    "expression",
    "tile",
    "presence",
    "grounded_caption",
    "region",
    "marks",
]
TASKS: tuple[Task, ...] = get_args(Task)
PHRASE_TASKS: set[Task] = {"grounded_chat", "locate", "absent", "expression", "tile", "presence", "grounded_caption"}
REGION_TASKS: set[Task] = {"region", "region_chat"}
PLAIN_TASKS: set[Task] = {"caption", "chat", "presence", "marks"}

_MAX_MARKS = 6
_EMPTY_TILES = 0.2  # the share cut anywhere: at inference most tiles hold nothing
_MIN_VISIBLE = 0.25  # of an object's box, for it to count as in a tile


@dataclass(frozen=True)
class View:
    """How the model is shown a record's image."""

    mirrored: bool = False
    window: Window | None = None
    marks: tuple[Region, ...] = ()

    @property
    def recurs(self) -> bool:
        """Whether the same picture will come again, so that its features are worth keeping."""
        return not self.window and not self.marks

    def apply(self, image: Image.Image) -> Image.Image:
        image = ImageOps.mirror(image) if self.mirrored else image
        return draw_marks(image, self.marks) if self.marks else image.crop(self.window) if self.window else image


@dataclass(frozen=True)
class Sample:
    task: Task
    conversation: Conversation
    view: View


@dataclass(frozen=True)
class Sampling:
    """What a stage makes of each record."""

    quotas: Mapping[Task, int] = field(default_factory=dict)
    masks: int = 0  # at most this many targets of a visit carry their mask
    snaps: bool = False  # half the clicks and boxes go through SAM
    flips: bool = False
    tower_side: int = 512


def count_available(record: Record, tower_side: int) -> dict[str, int]:
    """How many different samples each task can make of `record`; also its masks, and its region chats that ground."""
    counts: dict[str, int] = {task: len(subjects) for task, subjects in _subjects(record, tower_side).items()}
    counts["masks"] = sum(one["mask"] is not None for one in record["objects"] if not one["crowd"])
    counts["region_links"] = sum(chat["grounded"] for chat in record["chats"] if _has_regions(chat))
    return counts


def _has_regions(chat: Chat) -> bool:
    return any(turn["regions"] for turn in chat["turns"])


def _small_objects(record: Record, tower_side: int) -> list[int]:
    sides = tile_sides(size_of(record), tower_side) if record["objects"] else []
    named = objects_by_name(record).values() if sides else ()
    return [index for indices in named for index in indices if side_for(record["objects"][index]["box"], sides)]


def _subjects(record: Record, tower_side: int) -> dict[Task, Sequence[Any]]:
    """What the samples of each task can be about."""
    present, absent, singles = list(objects_by_name(record)), record["absent"], single_objects(record)
    named = [index for index in singles if record["objects"][index]["name"]]
    plain = [chat for chat in record["chats"] if not _has_regions(chat)]
    return {
        "caption": record["captions"],
        "chat": [chat for chat in plain if not chat["grounded"]],
        "grounded_chat": [chat for chat in plain if chat["grounded"]],
        "region_chat": [chat for chat in record["chats"] if _has_regions(chat)],
        "locate": present,
        "absent": absent,
        "expression": [(index, text) for index, one in enumerate(record["objects"]) for text in one["expressions"]],
        "tile": range(max(1, len({*present, *absent} - set(record["partial"]))))
        if _small_objects(record, tower_side)
        else [],
        "presence": [True] * len(present) + [False] * min(len(absent), len(present)),
        "grounded_caption": range(max(1, len(record["captions"]))) if present else [],
        "region": singles,
        "marks": range(min(len(named), _MAX_MARKS)) if len(named) > 1 else [],
    }


class SampleMaker:
    """The samples of one visit to a record. They depend on the record, `seed` and the visit's number alone."""

    def __init__(self, record: Record, sampling: Sampling, seed: Sequence[int], visit: int) -> None:
        self._sampling, self._seed, self._visit = sampling, seed, visit
        self._rng = np.random.default_rng([*seed, visit, 1])
        mirrored = mirror(record) if sampling.flips and self._rng.random() < 0.5 else None
        self._record, self._view = mirrored or record, View(mirrored=mirrored is not None)
        self._objects, self._named = self._record["objects"], objects_by_name(self._record)
        self._masks_left = sampling.masks

    def make(self) -> list[Sample]:
        """Up to its quota from each task. Later visits go on where this one stopped, so all subjects get their turn."""
        samples = []
        for task, subjects in _subjects(self._record, self._sampling.tower_side).items():
            if not (count := min(self._sampling.quotas.get(task, 0), len(subjects))):
                continue
            if task in ("tile", "marks"):  # their samples share a picture of their own
                view, conversations = getattr(self, f"_{task}")(count)
            else:
                order = np.random.default_rng(self._seed).permutation(len(subjects))
                turns = range(self._visit * count, (self._visit + 1) * count)
                view, conversations = (
                    self._view,
                    [getattr(self, f"_{task}")(subjects[order[at % len(order)]]) for at in turns],
                )
            samples += [Sample(task, conversation, view) for conversation in conversations]
        return samples

    def _caption(self, caption: str) -> Conversation:
        return [Turn([pick(self._rng, CAPTION_PROMPTS)], [caption])]

    def _chat(self, chat: Chat) -> Conversation:
        return [self._turn(exchange, chat["grounded"]) for exchange in chat["turns"]]

    _grounded_chat = _region_chat = _chat

    def _locate(self, name: str) -> Conversation:
        return [locate_turn(name, self._targets(self._named[name]))]

    def _absent(self, name: str) -> Conversation:
        return [locate_turn(name, [])]

    def _expression(self, subject: tuple[int, str]) -> Conversation:
        return [locate_turn(subject[1], self._targets([subject[0]]))]

    def _presence(self, is_present: bool) -> Conversation:
        name = pick(self._rng, list(self._named) if is_present else self._record["absent"])
        return self._chat(robustness.presence(self._record, name, robustness.pick_wording(self._rng)))

    def _grounded_caption(self, _number: int) -> Conversation:
        linked = next(instructions.grounded_caption(self._record, self._rng), None)
        return self._chat(linked or next(instructions.object_list(self._record, self._rng)))

    def _region(self, index: int) -> Conversation:
        one = self._objects[index]
        answer = pick(self._rng, one["descriptions"]) if one["descriptions"] else one["name"] or ""
        return [describe_turn(self._pointed(Pointer(kind="any", points=[], object=index)), answer)]

    def _marks(self, count: int) -> tuple[View, list[Conversation]]:
        named = [self._objects[index] for index in single_objects(self._record) if self._objects[index]["name"]]
        marked = instructions.shuffled(named, self._rng)[:_MAX_MARKS]
        conversations: list[Conversation] = []
        for index, one in enumerate(marked[:count]):
            cited = " and ".join(write_mark(at) for at, other in enumerate(marked) if other["name"] == one["name"])
            ways = [(f"What is at {write_mark(index)}?", one["name"]), (f"Which mark is on the {one['name']}?", cited)]
            question, answer = pick(self._rng, ways)
            conversations.append([Turn([question], [answer])])
        return replace(
            self._view, marks=tuple(whole_shape(one, size_of(self._record)) for one in marked)
        ), conversations

    def _tile(self, count: int) -> tuple[View, list[Conversation]]:
        """A tile such as inference cuts, asked for the names in it and then for others."""
        rng, size = self._rng, np.array(size_of(self._record))
        anchor = self._objects[pick(rng, _small_objects(self._record, self._sampling.tower_side))]
        side = side_for(anchor["box"], tile_sides(size_of(self._record), self._sampling.tower_side)) or 0
        low, high = np.subtract(anchor["box"][2:], side), np.array(anchor["box"][:2])
        partial = self._record["partial"]
        anywhere = rng.random() < _EMPTY_TILES and anchor["name"] not in partial
        corner = rng.uniform(0, size) - side / 2 if anywhere else rng.uniform(low, high)
        left, top = corner.clip(0, np.maximum(size - side, 0)).astype(int).tolist()
        window = left, top, min(left + side, int(size[0])), min(top + side, int(size[1]))

        inside = {
            name: [
                i
                for i in indices
                if shared_area(self._objects[i]["box"], window) >= _MIN_VISIBLE * box_area(self._objects[i])
            ]
            for name, indices in self._named.items()
        }
        names = instructions.shuffled([*self._named, *self._record["absent"]], rng)
        names.sort(key=lambda name: (name != anchor["name"], not inside.get(name), name in partial))
        turns = [locate_turn(name, self._targets(inside.get(name, []), window)) for name in names[:count]]
        return replace(self._view, window=window), [[turn] for turn in turns]

    def _turn(self, exchange: Exchange, grounded: bool) -> Turn:
        regions = [self._pointed(pointer) for pointer in exchange["regions"]]
        (question,) = fill_placeholders([exchange["question"] + GROUNDING_REQUEST * grounded], regions)
        text, done = exchange["answer"], 0
        answer: list[str | Mention] = []
        for link in exchange["links"]:
            answer += [
                text[done : link["start"]],
                Mention(text[link["start"] : link["end"]], self._targets(link["objects"])),
            ]
            done = link["end"]
        return Turn(question, [*answer, text[done:]])

    def _pointed(self, pointer: Pointer) -> Region:
        if pointer["points"] or pointer["object"] is None:
            region = drawn_region(pointer)
        else:
            region = point_at(self._objects[pointer["object"]], size_of(self._record), self._rng, pointer["kind"])
        return replace(
            region, snap=self._sampling.snaps and region.kind in ("point", "box") and self._rng.random() < 0.5
        )

    def _targets(self, indices: Sequence[int], window: Window | None = None) -> list[Target]:
        size = size_of(self._record)
        left, top, right, bottom = window or (0, 0, *size)
        targets = []
        for one in instructions.shuffled([self._objects[index] for index in indices], self._rng):
            mask = (
                decode_mask(one["mask"], size)[top:bottom, left:right].copy()
                if one["mask"] and self._masks_left
                else None
            )
            self._masks_left -= mask is not None
            x1, y1, x2, y2 = (np.clip(one["box"], (left, top) * 2, (right, bottom) * 2) - (left, top) * 2).tolist()
            targets.append(Target((x1, y1, x2, y2), mask))
        return targets
