"""Which photographs a set of records shows, whatever their files are called: by COCO id and by content."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from deixis.data.records import Record
from deixis.model.files import hash_files, read_json


@lru_cache(maxsize=1 << 20)
def _hash(path: str, _size: int, _changed: int) -> str:
    return hash_files([Path(path)])


def image_hash(record: Record) -> str | None:
    """Of the file's bytes. None if the record has no image, or its image was not looked for."""
    path = Path(record["image"] or "")
    if not (path.is_absolute() and path.is_file()):
        return None
    status = path.stat()
    return _hash(str(path), status.st_size, status.st_mtime_ns)


@dataclass
class ImageSet:
    coco_ids: set[int] = field(default_factory=set)
    hashes: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, path: Path) -> "ImageSet":
        content = read_json(path)
        return cls(set(content["coco_ids"]), set(content["hashes"]))

    def to_json(self) -> dict[str, list[int] | list[str]]:
        return {"coco_ids": sorted(self.coco_ids), "hashes": sorted(self.hashes)}

    def add(self, records: Iterable[Record]) -> "ImageSet":
        for record in records:
            if record["coco_id"] is not None:
                self.coco_ids.add(record["coco_id"])
            if digest := image_hash(record):
                self.hashes.add(digest)
        return self

    def __or__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet(self.coco_ids | other.coco_ids, self.hashes | other.hashes)

    def __contains__(self, record: Record) -> bool:
        return record["coco_id"] in self.coco_ids or image_hash(record) in self.hashes
