"""Referring expressions that the labels prove to fit one object alone."""

import math
from collections.abc import Callable

from deixis.data.records import Record, box_area, objects_by_name, size_of
from deixis.data.synthesis.words import NUMBERS, is_countable, plural

_MAX_RIVALS = 6
_MIN_SHARE = 0.002  # of the image; a reader would not notice anything smaller
_SIZE_RATIO = 2


def is_noticeable(record: Record, index: int) -> bool:
    return box_area(record["objects"][index]) >= _MIN_SHARE * math.prod(size_of(record))


def precedes(first: list[float], second: list[float], axis: int) -> bool:
    """Whether one box is clearly left of (axis 0) or above (axis 1) another: by both edges, and by a margin."""
    shifts = second[axis] - first[axis], second[axis + 2] - first[axis + 2]
    mean_length = (first[axis + 2] - first[axis] + second[axis + 2] - second[axis]) / 2
    return min(shifts) > 0 and sum(shifts) / 2 > (0.4, 0.8)[axis] * mean_length


def unique_expressions(record: Record) -> dict[int, list[str]]:
    """By object. Only names whose every instance is labelled can prove anything."""
    found: dict[int, list[str]] = {}
    for name, indices in objects_by_name(record, complete=True).items():
        if len(indices) == 1:
            found[indices[0]] = [f"the {name}"]
        elif is_countable(name) and len(indices) <= _MAX_RIVALS and all(is_noticeable(record, i) for i in indices):
            found |= {index: texts for index in indices if (texts := _among_rivals(record, name, index, indices))}
    return {index: texts for index, texts in found.items() if is_noticeable(record, index)}


def _among_rivals(record: Record, name: str, index: int, indices: list[int]) -> list[str]:
    own, rivals = record["objects"][index], [record["objects"][other] for other in indices if other != index]
    box, group, pair = own["box"], f"of the {NUMBERS[len(indices)]} {plural(name)}", len(rivals) == 1

    def beats(test: Callable[[list[float]], bool]) -> int:
        return sum(test(rival["box"]) for rival in rivals)

    left_of, right_of = beats(lambda other: precedes(box, other, 0)), beats(lambda other: precedes(other, box, 0))
    texts = []
    for side, count in (("left", left_of), ("right", right_of)):
        if count == len(rivals):
            texts += [f"the {side}most {name}", f"the {name} on the {side}" if pair else f"the {side}most {group}"]
    if left_of == right_of == 1 and len(rivals) == 2:
        texts += [f"the {name} in the middle", f"the middle one {group}"]
    if beats(lambda other: precedes(box, other, 1)) == len(rivals):
        texts.append(f"the {'upper' if pair else 'topmost'} {name}")
    if beats(lambda other: precedes(other, box, 1)) == len(rivals):
        texts.append(f"the {'lower' if pair else 'lowest'} {name}")
    if all(box_area(own) >= _SIZE_RATIO * box_area(rival) for rival in rivals):
        texts.append(f"the {name} that looks {'larger' if pair else 'largest'}")
    if all(_SIZE_RATIO * box_area(own) <= box_area(rival) for rival in rivals):
        texts.append(f"the {name} that looks {'smaller' if pair else 'smallest'}")
    return texts
