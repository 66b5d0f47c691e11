"""Turning or mirroring a record's coordinates as its image is turned or mirrored."""

import json
from copy import deepcopy

import numpy as np

from deixis.data.masks import decode_mask, encode_mask
from deixis.data.records import Record, size_of

MIRROR = 2
# For each EXIF orientation: whether to swap the axes, and then whether to reverse x and y.
_ORIENTATIONS = {
    MIRROR: (False, True, False),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def reorient(record: Record, orientation: int) -> Record:
    """A copy whose boxes, masks and pointers follow the image through an EXIF `orientation`. Words are untouched."""
    swap, reverse_x, reverse_y = _ORIENTATIONS[orientation]
    old = size_of(record)
    new = old[::-1] if swap else old

    def move(flat: list[float]) -> np.ndarray:
        points = np.reshape(flat, (-1, 2))[:, :: -1 if swap else 1]
        return np.where([reverse_x, reverse_y], new - points, points)

    record = deepcopy(record)
    record["size"] = list(new)
    for one in record["objects"]:
        one["box"] = np.sort(move(one["box"]), 0).ravel().tolist()
        if one["mask"] and one["mask"].startswith("["):
            one["mask"] = json.dumps([move(polygon).ravel().tolist() for polygon in json.loads(one["mask"])])
        elif one["mask"]:
            mask = decode_mask(one["mask"], old)
            one["mask"] = encode_mask((mask.T if swap else mask)[:: -1 if reverse_y else 1, :: -1 if reverse_x else 1])
    for pointer in (pointer for chat in record["chats"] for turn in chat["turns"] for pointer in turn["regions"]):
        points = move(pointer["points"])
        pointer["points"] = (np.sort(points, 0) if pointer["kind"] == "box" else points).ravel().tolist()
    return record
