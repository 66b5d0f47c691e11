"""`images/` beside `masks/`, whose PNG files hold a class number in each pixel."""

from pathlib import Path

import numpy as np
from PIL import ImageOps
from scipy import ndimage

from deixis.data.images import list_images
from deixis.data.readers.reading import Reading, mark_absent, mask_object, split_of
from deixis.data.readers.yolo import name_list
from deixis.data.records import Record
from deixis.model.errors import DeixisError
from deixis.model.image import open_image

_VOID = 255  # borders and unlabelled pixels, as in Pascal VOC
_BACKGROUNDS = ("background", "unlabeled", "unlabelled", "bg")
_MAX_PIECES = 1000


def mask_files(folder: Path) -> list[Path]:
    return [path for path in list_images(folder) if "masks" in map(str.lower, path.relative_to(folder).parts)]


def read_mask_folder(reading: Reading, _content: None) -> list[Record]:
    """Each connected piece of a class is one object."""
    folder = reading.path
    listed = name_list(folder)
    names = dict(enumerate(listed, start=0 if listed and listed[0].strip("_").lower() in _BACKGROUNDS else 1))
    records = []
    for path in mask_files(folder):
        with reading.entry("mask", path) as origin:
            indices = _read_indices(path, names)
            inside = [
                part if part.lower() != "masks" else "images" for part in path.relative_to(folder).with_suffix("").parts
            ]
            record = reading.record(origin, reading.any_suffix("/".join(inside)), indices.shape[::-1])
            record["split"] = split_of(path.relative_to(folder).parent)
            for index in np.flatnonzero(np.bincount(indices.ravel()))[int(indices.min() == 0) :].tolist():
                if index == _VOID and not (index in names or (reading.classes and str(index) in reading.classes)):
                    continue
                name = reading.class_name(index, names)
                pieces, count = ndimage.label(indices == index, np.ones((3, 3)))
                if count > _MAX_PIECES:
                    raise DeixisError(f"class {index} is in {count} pieces; the limit is {_MAX_PIECES}")
                record["objects"] += [mask_object(name, pieces == piece) for piece in range(1, count + 1)]
                # Touching objects are one piece and a hidden one is several, so pieces cannot be counted on.
                record["partial"].append(name)
            records.append(record)
    return mark_absent(records)


def _read_indices(path: Path, names: dict[int, str]) -> np.ndarray:
    with open_image(path) as file:
        if file.format != "PNG":
            raise DeixisError(f"a mask is a PNG, whose values are exact, not a {file.format}")
        pixels = np.asarray(ImageOps.exif_transpose(file)).astype(np.uint16)
    if pixels.ndim == 3:
        if file.mode != "LA" and (pixels[..., :3] != pixels[..., :1]).any():
            raise DeixisError("a mask holds class numbers, as a palette or grey image; this one holds colours")
        pixels = pixels[..., 0]
    # Black and white marks one class, unless there are several for white to be the void of.
    is_binary = file.mode != "P" and len(names.keys() - {0}) <= 1 and np.isin(pixels, (0, _VOID)).all()
    return pixels // _VOID if is_binary else pixels
