"""`deixis data show`: samples as training gives them to the model."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from deixis.data.images import open_record_image, shrunk
from deixis.data.records import Record
from deixis.data.tasks import TASKS, Sample, SampleMaker, Sampling, count_available
from deixis.model.compact_mask import CompactMask
from deixis.model.conversation import Mention, write_parts
from deixis.model.drawing import draw_groundings, draw_regions
from deixis.model.errors import DeixisError, blame
from deixis.model.region import Region
from deixis.model.results import Grounding, Instance
from deixis.scripts.page import Figure, Section, write_page

_PICTURE_SIDE = 640


def write_gallery(records: list[Record], tasks: Sequence[str], count: int, seed: int, out: Path) -> dict[str, int]:
    """Up to `count` samples of each task, each from another image while there are enough. Gives how many."""
    if unknown := set(tasks) - set(TASKS):
        raise DeixisError(f"unknown task {min(unknown)!r}; the tasks are {', '.join(TASKS)}")
    order = np.random.default_rng(seed).permutation(len(records))
    sections = []
    for task in (task for task in TASKS if task in tasks or not tasks):
        sampling = Sampling({task: 1}, masks=99, flips=True)
        usable = list(
            islice(((i, n) for i in order if (n := count_available(records[i], sampling.tower_side)[task])), count)
        )
        visits = islice(((index, visit) for visit in range(count) for index, most in usable if visit < most), count)
        figures = []
        for index, visit in visits:
            with blame(records[index]["origin"]):
                (sample,) = SampleMaker(records[index], sampling, (seed, index), visit).make()
                figures.append(draw_sample(sample, open_record_image(records[index]), records[index]["origin"]))
        if figures:
            sections.append(Section(task, "", figures))
    write_page(out, "Training samples", sections)
    return {section.title: len(section.figures) for section in sections}


def draw_sample(sample: Sample, image: Image.Image | None, origin: str) -> Figure:
    picture = sample.view.apply(image) if image else Image.new("RGB", (320, 8), "grey")
    lines = []
    for turn in sample.conversation:
        lines += [
            f"{who}: {write_parts('', parts, picture.size, 'seg')}"
            for who, parts in (("User", turn.question), ("Model", turn.answer))
        ]
    empty = np.zeros(picture.size[::-1], bool)
    groundings = [
        Grounding(
            part.phrase,
            (0, 0),
            [Instance(t.box, CompactMask.of(empty if t.mask is None else t.mask), 1) for t in part.targets or ()],
        )
        for turn in sample.conversation
        for part in turn.answer
        if isinstance(part, Mention)
    ]
    regions = [part for turn in sample.conversation for part in turn.question if isinstance(part, Region)]
    picture = draw_regions(draw_groundings(picture, groundings, scores=False), regions, [one.kind for one in regions])
    picture = shrunk(picture, _PICTURE_SIDE, _PICTURE_SIDE)
    return Figure(picture, "\n".join([*lines, f"({Path(origin).name}{', mirrored' * sample.view.mirrored})"]))
