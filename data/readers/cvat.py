"""CVAT's XML for images: boxes, polygons, ellipses and masks."""

from xml.etree.ElementTree import Element

import numpy as np

from deixis.data.readers.reading import (
    Reading,
    ellipse,
    mark_absent,
    mask_object,
    numbers,
    polygon_object,
    rectangle,
    rotate,
    split_of,
)
from deixis.data.records import LabelledObject, Record, size_of
from deixis.model.errors import DeixisError
from deixis.model.image import Size

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def read_cvat(reading: Reading, root: Element) -> list[Record]:
    if root.find("track") is not None:
        raise DeixisError(f"{reading.path}: it holds video tracks; export it as CVAT for images")
    records, other_shapes = [], []
    for image in root.iterfind("image"):
        record = None
        with reading.entry(f"image {image.get('name')}") as origin:
            size = numbers([image.get("width"), image.get("height")]).astype(int).tolist()
            record = reading.record(origin, image.get("name", ""), size)
            record["split"] = split_of(image.get("subset", ""))
            records.append(record)
        for number, shape in enumerate(image if record else [], start=1):
            if record and shape.tag in _WITH_AREA:
                with reading.entry(f"image {image.get('name')}, shape {number}"):
                    record["objects"].append(_read_shape(shape, size_of(record)))
            else:
                other_shapes.append((record, shape.get("label", "").strip()))
    mark_absent(records)
    # A point, line or tag has no area to train on, but it shows that its class is there.
    for record, name in other_shapes:
        if record:
            record["absent"] = [other for other in record["absent"] if other != name]
            record["partial"].append(name)
    return records


def _read_shape(shape: Element, size: Size) -> LabelledObject:
    name, degrees = shape.get("label", "").strip(), numbers([shape.get("rotation", "0")])[0]
    if not name:
        raise DeixisError("it has no label")
    if shape.tag == "mask":
        return mask_object(name, _read_mask(shape, size))
    if shape.tag == "polygon":
        values = numbers(shape.get("points", "").replace(";", ",").split(","))
        if len(values) % 2:
            raise DeixisError("its points are not x,y pairs")
        return polygon_object(name, values.reshape(-1, 2), size)
    if shape.tag == "ellipse":
        points = ellipse(*numbers(map(shape.get, ("cx", "cy", "rx", "ry"))).reshape(2, 2))
    else:
        points = rectangle(*numbers(map(shape.get, ("xtl", "ytl", "xbr", "ybr"))))
    return polygon_object(name, rotate(points, points.mean(0), degrees), size, outlines=shape.tag == "ellipse")


def _read_mask(shape: Element, size: Size) -> np.ndarray:
    """Runs go row by row over the mask's own window, and start with background."""
    left, top, width, height = numbers(map(shape.get, ("left", "top", "width", "height"))).astype(int)
    runs = numbers(shape.get("rle", "").split(",")).astype(int)
    if (
        runs.min() < 0
        or runs.sum() != width * height
        or min(left, top, width, height) < 0
        or width * height > 2 * size[0] * size[1]
    ):
        raise DeixisError(f"the mask's runs do not fill a {width} x {height} window of the image")
    mask = np.zeros(size[::-1], bool)
    window = mask[top : top + height, left : left + width]
    window[:] = np.repeat(np.arange(len(runs)) % 2, runs).reshape(height, width)[: len(window), : window.shape[1]]
    return mask
