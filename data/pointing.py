"""Clicks, boxes and scribbles on an object, drawn as a person would."""

import numpy as np
from scipy import ndimage

from deixis.data.masks import decode_mask
from deixis.data.records import LabelledObject, Pointer, RegionKind
from deixis.model.image import Size
from deixis.model.region import Region

_STROKE_STEPS = 24


def whole_shape(one: LabelledObject, size: Size) -> Region:
    """Its mask, or its box if it has none."""
    mask = decode_mask(one["mask"], size) if one["mask"] else None
    return Region.mask(mask) if mask is not None and mask.any() else Region.box(*one["box"])


def drawn_region(pointer: Pointer) -> Region:
    """For a pointer that has its own coordinates."""
    if pointer["kind"] == "scribble":
        return Region.scribble(np.reshape(pointer["points"], (-1, 2)))
    return Region.point(*pointer["points"]) if pointer["kind"] == "point" else Region.box(*pointer["points"])


def point_at(one: LabelledObject, size: Size, rng: np.random.Generator, kind: RegionKind = "any") -> Region:
    shape = whole_shape(one, size)
    if kind == "any":
        kind = rng.choice(["mask", "box", "point", "scribble"] if shape.kind == "mask" else ["box", "box", "point"])
    corners = np.reshape(one["box"], (2, 2))
    extent = corners[1] - corners[0]
    if kind == "mask":
        return shape
    if kind == "box":
        return Region.box(*(corners + rng.uniform(-0.05, 0.05, (2, 2)) * extent).clip(0, size).ravel())
    if shape.kind == "box":  # only the middle of a box is likely to be the object
        return Region.point(*(corners.mean(0) + rng.uniform(-0.1, 0.1, 2) * extent))

    x1, y1, x2, y2 = map(int, shape.bounds(size))
    depth = ndimage.distance_transform_cdt(np.pad(shape.data[y1:y2, x1:x2], 1))
    chances = depth.ravel().astype(float) ** 3  # people aim where a thing is thick
    start = np.array(np.unravel_index(rng.choice(depth.size, p=chances / chances.sum()), depth.shape))
    path = [start] if kind == "point" else _wander(depth, start, rng)
    points = np.array(path)[:, ::-1] + (x1 - 0.5, y1 - 0.5)
    return Region.point(*points[0]) if kind == "point" else Region.scribble(points)


def _wander(depth: np.ndarray, start: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """A smooth stroke of row, column cells. It bends away from edges, and ends where it would have to turn back."""
    stride = max(1.5, 0.7 * max(depth.shape) / _STROKE_STEPS)
    away = np.argwhere(depth > 0).mean(0) - start + rng.normal(0, 1, 2)
    heading, bend, path = np.arctan2(*away), 0.0, [start]
    for _ in range(_STROKE_STEPS):
        bend = 0.7 * bend + rng.normal(0, 0.15)
        for turn in (0, 0.4, -0.4, 0.8, -0.8, 1.3, -1.3):
            direction = np.array([np.sin(heading + bend + turn), np.cos(heading + bend + turn)])
            ahead = np.rint(path[-1] + np.linspace(0.25, 2, 8)[:, None] * stride * direction).astype(int)
            if depth[tuple(ahead.clip(0, np.array(depth.shape) - 1).T)].all():
                heading += bend + turn
                path.append(ahead[3])
                break
        else:
            break
    return path
