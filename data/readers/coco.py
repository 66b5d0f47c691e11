"""COCO and LVIS. Masks are optional, and one file may hold both objects and captions."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, FiniteFloat, PositiveInt

from deixis.data.images import coco_id
from deixis.data.masks import check_mask
from deixis.data.readers.reading import Reading, Text, fit_box, mark_absent
from deixis.data.records import LabelledObject, Record, clean, new_object, size_of
from deixis.model.config import parse
from deixis.model.errors import DeixisError

Id = int | str


class _Image(BaseModel):
    id: Id
    file_name: str = ""
    coco_url: str | None = None
    width: PositiveInt
    height: PositiveInt
    neg_category_ids: list[Id] = []
    not_exhaustive_category_ids: list[Id] = []


class _Category(BaseModel):
    id: Id
    name: Text


class _File(BaseModel):
    images: list[dict[str, Any]]
    categories: list[_Category] = []
    annotations: list[dict[str, Any]]


class _Caption(BaseModel):
    image_id: Id
    caption: str


class _Instance(BaseModel):
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    segmentation: list[Any] | dict[str, Any] | None = None
    iscrowd: bool = False
    attributes: Any = None


@dataclass
class CocoFile:
    records: dict[str, Record] = field(default_factory=dict)  # by image id
    objects: dict[str, tuple[str, int]] = field(default_factory=dict)  # by annotation id: its image's id, its index
    names: dict[str, str] = field(default_factory=dict)  # by category id

    def locate(self, annotation: Id, image: str | None = None) -> tuple[str, int]:
        """Where an annotation that another file cites has gone. With `image`, it must be one of that image's."""
        place = self.objects.get(str(annotation))
        if place is None or image not in (None, place[0]):
            raise DeixisError(f"annotation {annotation} is not a usable one of this image in the instances file")
        return place


def is_lvis(content: dict[str, Any]) -> bool:
    images = content.get("images")
    return isinstance(images, list) and any(isinstance(one, dict) and "neg_category_ids" in one for one in images[:1])


def read_coco(reading: Reading, content: Any) -> list[Record]:
    return list(index_coco(reading, content).records.values())


def index_coco(reading: Reading, content: Any, wanted: set[str] | None = None) -> CocoFile:
    """With `wanted` image ids, the others are not looked for."""
    file, lvis = parse(_File, content, reading.path), is_lvis(content)
    names = {str(one.id): clean(one.name.replace("_", " ") if lvis else one.name) for one in file.categories}
    listed, result = {str(entry.get("id")) for entry in file.images}, CocoFile(names=names)
    for entry in file.images:
        if wanted is None or str(entry.get("id")) in wanted:
            with reading.entry(f"image {entry.get('id')}") as origin:
                image = parse(_Image, entry)
                if str(image.id) in result.records:
                    raise DeixisError("two images have this id")
                result.records[str(image.id)] = _read_image(reading, origin, image, names)

    # CVAT sets iscrowd on whatever it stores as RLE.
    masked = [entry for entry in file.annotations if entry.get("segmentation")]
    all_crowds = bool(masked) and all(entry.get("iscrowd") for entry in masked)
    for index, entry in enumerate(file.annotations):
        with reading.entry(f"annotation {entry.get('id', f'number {index + 1}')}"):
            note = parse(_Caption, entry) if "caption" in entry and "bbox" not in entry else parse(_Instance, entry)
            if str(note.image_id) not in listed:
                raise DeixisError(f"image_id {note.image_id} is not among the images")
            if (record := result.records.get(str(note.image_id))) is None:
                continue
            if isinstance(note, _Instance):
                record["objects"].append(_read_object(note, names, record, all_crowds))
                result.objects[str(entry.get("id"))] = str(note.image_id), len(record["objects"]) - 1
            elif note.caption.strip():
                record["captions"].append(clean(note.caption))
    if not lvis:
        mark_absent(list(result.records.values()))
    return result


def _read_image(reading: Reading, origin: str, image: _Image, names: dict[str, str]) -> Record:
    name = image.file_name.strip() or image.coco_url
    if not name:
        raise DeixisError("it has no file_name")
    record = reading.record(origin, name, (image.width, image.height))
    record["coco_id"] = record["coco_id"] or coco_id(image.coco_url or "")
    # An excerpt of LVIS may cite categories that it does not list.
    record["absent"] = [names[str(one)] for one in image.neg_category_ids if str(one) in names]
    record["partial"] = [names[str(one)] for one in image.not_exhaustive_category_ids if str(one) in names]
    return record


def _read_object(note: _Instance, names: dict[str, str], record: Record, all_crowds: bool) -> LabelledObject:
    if str(note.category_id) not in names:
        raise DeixisError(f"category_id {note.category_id} is not among the categories")
    (x, y, w, h), size = note.bbox, size_of(record)
    from_cvat = isinstance(note.segmentation, dict) and (all_crowds or isinstance(note.attributes, dict))
    crowd = note.iscrowd and not from_cvat
    return new_object(
        names[str(note.category_id)], fit_box([x, y, x + w, y + h], size), check_mask(note.segmentation, size), crowd
    )
