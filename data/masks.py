"""COCO's mask encodings, in which records hold their masks until one is needed."""

import json
import warnings
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from deixis.model.errors import DeixisError
from deixis.model.image import Size


def decode_mask(encoded: str, size: Size) -> np.ndarray:
    """bool [height, width] from the JSON of polygons or of either form of RLE."""
    shape = json.loads(encoded)
    if isinstance(shape, list):
        shape = coco_masks.merge(coco_masks.frPyObjects(shape, size[1], size[0]))
    elif isinstance(shape["counts"], list):
        shape = coco_masks.frPyObjects(shape, size[1], size[0])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools under NumPy 2
        return coco_masks.decode(shape).view(bool)


def encode_mask(mask: np.ndarray) -> str:
    runs = coco_masks.encode(np.asfortranarray(mask, dtype=np.uint8))
    return json.dumps({"size": runs["size"], "counts": runs["counts"].decode()})


def check_mask(shape: Any, size: Size) -> str | None:
    """The JSON of parsed polygons or RLE, or None if they are empty. pycocotools trusts its input, so we cannot."""
    if not shape:
        return None
    width, height = size
    if isinstance(shape, dict):
        counts = shape.get("counts")
        if shape.get("size") != [height, width]:
            raise DeixisError(f"the mask's size is {shape.get('size')}, but the image's is {[height, width]}")
        runs = _read_runs(counts) if isinstance(counts, str) else counts
        if not isinstance(runs, list) or not all(isinstance(run, int) and run >= 0 for run in runs):
            raise DeixisError("the mask's counts are not run lengths")
        if sum(runs) != width * height:
            raise DeixisError(f"the mask's runs cover {sum(runs)} pixels, not {width * height}")
        return json.dumps({"size": [height, width], "counts": counts})
    try:
        polygons = [
            np.array(polygon, float).reshape(-1, 2) for polygon in (shape if isinstance(shape[0], list) else [shape])
        ]
    except (TypeError, ValueError):
        raise DeixisError("a polygon is not a list of x, y pairs") from None
    if not all((np.abs(polygon) <= 4 * max(size)).all() for polygon in polygons):
        raise DeixisError(f"a polygon reaches far outside the {width} x {height} image")
    kept = [polygon.ravel().tolist() for polygon in polygons if len(polygon) >= 3]
    return json.dumps(kept) if kept else None


def _read_runs(text: str) -> list[int]:
    """Compressed RLE: signed groups of five bits, and from the fourth on each run is relative to the one two before."""
    runs: list[int] = []
    value = shift = 0
    for code in (byte - 48 for byte in text.encode()):
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            runs.append(value - (1 << shift if code & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
