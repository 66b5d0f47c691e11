"""COCO's mask encodings, and scribbles and clicks drawn from a mask."""

import json
import warnings

import numpy as np
from pycocotools import mask as coco_masks
from scipy import ndimage

from deixis.model.image import Size


def decode_mask(encoded: str, size: Size) -> np.ndarray:
    """bool [height, width] from the JSON of polygons or of either form of RLE."""
    shape = json.loads(encoded)
    if isinstance(shape, list):
        shape = coco_masks.merge(coco_masks.frPyObjects(shape, size[1], size[0]))
    elif isinstance(shape["counts"], list):
        shape = coco_masks.frPyObjects(shape, size[1], size[0])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools under NumPy 2
        return np.ascontiguousarray(coco_masks.decode(shape), dtype=bool)


def inner_points(mask: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """[count, 2] x, y pixels of `mask`, likelier where it is thick, as a person would click."""
    rows, columns = ndimage.find_objects(mask.view(np.uint8))[0]
    depth = ndimage.distance_transform_cdt(np.pad(mask[rows, columns], 1))[1:-1, 1:-1].astype(float) ** 2
    y, x = np.unravel_index(rng.choice(depth.size, count, p=depth.ravel() / depth.sum()), depth.shape)
    return np.stack([x + columns.start, y + rows.start], 1) + 0.5
