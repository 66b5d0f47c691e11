"""Finding the photograph that a label file means, and telling when two names are one photograph."""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from PIL import ExifTags, Image

from deixis.model.errors import DeixisError
from deixis.model.image import Size, load_image, open_image

if TYPE_CHECKING:  # it needs the train extra, and listing a folder must not
    from deixis.data.records import Record

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_COCO_NAME = re.compile(r"(?:^|[/\\])(?:COCO_[a-z]+201[45]_)?(0{6}\d{6})\.\w+$")
_COCO_FOLDERS = ("train2017", "val2017", "train2014", "val2014")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's


def coco_id(name: str) -> int | None:
    """From a 2014 or 2017 file name. The `id` in a COCO-format file means nothing outside it."""
    found = _COCO_NAME.search(name)
    return int(found[1]) if found else None


def list_images(folder: Path) -> list[Path]:
    return sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in IMAGE_SUFFIXES and p.is_file())


class ImageFinder:
    def __init__(self, labels: Path, images: Path | None) -> None:
        """Look in `images`, or without it in the usual places around the file or folder `labels`."""
        here = labels.absolute() if labels.is_dir() else labels.absolute().parent
        split = labels.stem.rpartition("_")[2]  # instances_train2017.json goes with train2017/
        self._list = cache(_list_folder)
        bases = [images] if images else [here, here / "images", here.parent / "images", here.parent]
        inner = (split, "", "images", "flickr30k-images", *_COCO_FOLDERS)
        found = (self._descend(base.resolve(), [name]) for base in bases for name in inner)
        self._roots = list(dict.fromkeys(root for root in found if root and root.is_dir()))
        self._where = images or f"or beside {here}"

    def find(self, name: str) -> Path:
        """`name` may be a path on another machine or an address: its longest ending that exists here is taken."""
        parts = re.split(r"[/\\]+", name)
        names = [parts[-1], unquote(parts[-1]), _UPLOAD_PREFIX.sub("", unquote(parts[-1]))]
        if (number := coco_id(name)) is not None:
            names += [f"{prefix}{number:012d}.jpg" for prefix in ("", "COCO_train2014_", "COCO_val2014_")]
        if name.startswith("/") and Path(name).is_file():
            return Path(name)
        for start in range(len(parts)):
            for last in dict.fromkeys(names):
                for root in self._roots:
                    if (path := self._descend(root, [*parts[start:-1], last])) and path.is_file():
                        return path
        raise DeixisError(f"{name} is not in {self._where}; --images or data.images names the folder of images")

    def _descend(self, path: Path, parts: list[str]) -> Path | None:
        """Letter case counts only where it tells two files apart, as labels made on Windows need."""
        for part in filter(None, parts):
            if part == "..":
                path = path.parent
            elif (path / part).exists():
                path /= part
            elif len(alike := self._list(path).get(part.lower(), [])) == 1:
                path /= alike[0]
            else:
                return None
        return path


def _list_folder(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for child in folder.iterdir() if folder.is_dir() else ():
        names.setdefault(child.name.lower(), []).append(child.name)
    return names


def read_header(path: Path | str) -> tuple[Size, int]:
    """The size as displayed and the EXIF orientation, without decoding the pixels."""
    with open_image(path) as image:
        # For a PNG, Pillow would decode everything in search of EXIF.
        has_exif = image.format != "PNG" or "exif" in image.info
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
        return (image.size[::-1] if orientation in (5, 6, 7, 8) else image.size), orientation


def shrunk(image: Image.Image, width: int, height: int) -> Image.Image:
    """To fit that size. Pillow's `thumbnail` would leave nothing of a very thin image."""
    scale = min(1, width / image.width, height / image.height)
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), reducing_gap=2)


def open_record_image(record: "Record") -> Image.Image | None:
    if record["image"] is None:
        return None
    image = load_image(record["image"])
    if record["size"] and list(image.size) != record["size"]:
        raise DeixisError(f"the labels are for a size of {record['size']}, but {record['image']} is {list(image.size)}")
    return image


def opens(record: "Record", problems: list[str]) -> bool:
    """If it does not, the cause joins `problems`."""
    try:
        open_record_image(record)
    except DeixisError as error:
        problems.append(f"{record['origin']}: {error}")
        return False
    return True
