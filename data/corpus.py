"""Label files prepared once as memory-mapped `datasets` tables, split by image."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import xxhash
from pydantic import Field, NonNegativeInt, PositiveInt

from deixis.data import demo
from deixis.data.records import SCHEMA, Record
from deixis.data.sources import find_label_files, read_records
from deixis.data.tasks import count_available
from deixis.model.config import Settings
from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder, hash_files, read_json, write_json

_TABLE_VERSION = 1  # raise it when records or their counts change, so that old tables are prepared again


class DataSettings(Settings):
    train: list[str] = []  # noqa: RUF012  # label files, or folders of them
    validation: list[str] = []  # noqa: RUF012  # with none, here or in a folder above, images are held out
    images: str | None = None  # the folder of images, if it is not beside the labels
    validation_share: float = Field(default=0.1, ge=0, lt=1)
    max_images: PositiveInt | None = None  # train on a fixed random slice
    max_validation_images: NonNegativeInt = 64


@dataclass(frozen=True)
class Corpus:
    train: datasets.Dataset  # records, with a column `available` from `count_available`
    validation: datasets.Dataset
    vocabularies: list[list[str]]
    fingerprint: str  # of the label files' contents and the settings that choose among them

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        notes = read_json(folder / "corpus.json")
        table = datasets.load_from_disk(folder / "records").data
        train, validation = (
            datasets.Dataset(rows) for rows in (table.slice(0, notes["train"]), table.slice(notes["train"]))
        )
        return cls(train, validation, notes["vocabularies"], notes["fingerprint"])

    def vocabulary(self, record: Record) -> list[str]:
        return [] if record["vocabulary"] is None else self.vocabularies[record["vocabulary"]]


def available(records: datasets.Dataset, name: str) -> np.ndarray:
    """[records]: one of the counts of `count_available`."""
    return records.data.column("available").combine_chunks().field(name).to_numpy()


def prepare_corpus(settings: DataSettings, folder: Path) -> Path:
    """Read and check the label files unless `folder` already holds them. The result is for `Corpus.open`."""
    train_files, validation_files = _label_files(settings, folder)
    images = Path(settings.images).expanduser().resolve() if settings.images else None
    choice = settings.model_dump_json(exclude={"train", "validation", "images"})
    fingerprint = _hash(hash_files(train_files), hash_files(validation_files), choice)
    prepared = folder / f"table-{_hash(fingerprint, train_files, validation_files, images, _TABLE_VERSION)}"
    if prepared.exists():
        return prepared

    vocabularies: list[list[str]] = []
    train = _shuffled(read_records(train_files, images, vocabularies))
    validation = _shuffled(read_records(validation_files, images, vocabularies))
    if not validation_files and settings.validation_share and len(train) > 1:
        held = max(1, int(settings.validation_share * len(train)))
        validation = [record for record in train if record["image"]][: min(held, settings.max_validation_images)]
    held_out = {record["image"] for record in validation} - {None}
    train = [record for record in train if record["image"] not in held_out][: settings.max_images]
    validation = validation[: settings.max_validation_images]
    if not train:
        raise DeixisError(f"{train_files[0]}: no record is left to train on")

    rows = [{**record, "available": count_available(record, vocabularies)} for record in train + validation]
    counts = dict.fromkeys(count_available(train[0], vocabularies), datasets.Value("int32"))
    table = datasets.Dataset.from_list(rows, datasets.Features(**SCHEMA, available=counts))
    for stale in folder.glob("table-*"):
        shutil.rmtree(stale)
    datasets.disable_progress_bars()
    with atomic_folder(prepared) as draft:
        table.save_to_disk(draft / "records")
        write_json(
            draft / "corpus.json", {"train": len(train), "vocabularies": vocabularies, "fingerprint": fingerprint}
        )
    return prepared


def _label_files(settings: DataSettings, folder: Path) -> tuple[list[Path], list[Path]]:
    if not settings.train:
        raise DeixisError("this recipe has no data of its own; pass --data with a label file or a folder")
    train, validation = [], []
    for source in settings.train:
        path = demo.write_photographs(folder / "demo") if source == demo.PHOTOGRAPHS else Path(source).expanduser()
        for_training, for_validation = find_label_files(path)
        train += for_training
        validation += for_validation
    for source in settings.validation:
        unmarked, marked = find_label_files(Path(source).expanduser())
        validation += marked or unmarked
    return [*dict.fromkeys(path.resolve() for path in train)], [*dict.fromkeys(path.resolve() for path in validation)]


def _shuffled(records: list[Record]) -> list[Record]:
    """An order that depends on neither the seed nor where the files lie."""
    return sorted(records, key=lambda record: _hash(Path(record["image"]).name if record["image"] else record["chats"]))


def _hash(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
