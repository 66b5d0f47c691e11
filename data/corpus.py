"""A recipe's data, prepared once as a memory-mapped `datasets` table: mixed, split by image, and free of leaks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import datasets
import numpy as np
import xxhash
from datasets.arrow_writer import ArrowWriter
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from deixis.data import demo
from deixis.data.former_fingerprint import former_files
from deixis.data.identity import ImageSet
from deixis.data.images import ImageFinder, opens
from deixis.data.records import SCHEMA, Record, new_record
from deixis.data.sources import Labels, Source, find_labels, merge_records
from deixis.data.tasks import count_available
from deixis.model.config import Settings
from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder, hash_files, read_json, remove_folder, write_json
from deixis.model.image import UNREADABLE

_TABLE_VERSION = 2  # raise it when records or their counts change, so that old tables are prepared again


class SourceSettings(Settings):
    path: str  # a label file or a folder
    weight: PositiveFloat = 1  # how often its images come in an epoch
    images: str | None = None
    classes: str | None = None


Sources = list[Annotated[SourceSettings, BeforeValidator(lambda one: {"path": one} if isinstance(one, str) else one)]]
Groups = dict[str, list[tuple[Source, float]]]  # by role, each source with its weight


class DataSettings(Settings):
    train: Sources = []  # noqa: RUF012
    validation: Sources = []  # noqa: RUF012  # with none, here or in a folder above, images are held out
    evaluation: Sources = []  # noqa: RUF012  # benchmarks, whose images are never trained on
    images: str | None = None  # for sources that name none
    classes: str | None = None
    balance: float = Field(default=0, ge=0, le=1)  # a class in less than this share of images is repeated
    validation_share: float = Field(default=0.1, ge=0, lt=1)
    max_images: PositiveInt | None = None  # train on a fixed random slice
    max_validation_images: NonNegativeInt = 64


@dataclass(frozen=True)
class Corpus:
    folder: Path
    train: datasets.Dataset  # records, with the columns `repeats` and `available`
    validation: datasets.Dataset
    fingerprint: str  # of the label files' contents and the settings that choose among them
    parts: dict[str, Any]  # each file's hash and each setting, to say what a change of fingerprint means
    unreadable: list[str]  # why records were left out
    removed: int  # training records whose image is one of validation or evaluation

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        notes = read_json(folder / "corpus.json")
        train, validation = (
            datasets.Dataset.from_file(str(folder / f"{name}.arrow")) for name in ("train", "validation")
        )
        return cls(folder, train, validation, **notes)

    def images(self) -> ImageSet:
        """Those of `train`."""
        return ImageSet.read(self.folder / "images.json")

    def changed_images(self) -> Iterator[str]:
        """Those of `train` that are gone, or are not what they were when the table was made."""
        made, known = (self.folder / "corpus.json").stat().st_mtime, cache(self.images)
        for name in filter(None, self.train.data.column("image").to_pylist()):
            path = Path(name)
            if not path.exists() or (path.stat().st_ctime > made and hash_files([path]) not in known().hashes):
                yield name


def available(records: datasets.Dataset, name: str) -> np.ndarray:
    """[records]: one of the counts of `count_available`."""
    return np.concatenate([np.zeros(0, int), *(chunk.field(name) for chunk in records.data.column("available").chunks)])


def prepare_corpus(settings: DataSettings, folder: Path, tower_side: int) -> Path:
    """Read and check the labels unless `folder` already holds them. The result is for `Corpus.open`."""
    if not settings.train:
        raise DeixisError("this recipe has no data of its own; pass --data with a label file or a folder")
    groups = _groups(settings, folder)
    fingerprint, parts = _fingerprint(settings, groups, Labels.files)
    prepared = folder / f"table-{_hash(fingerprint, groups, tower_side, _TABLE_VERSION)}"
    if prepared.exists():
        return prepared

    unreadable: list[str] = []
    train, weights, validation, removed = _split(settings, groups, unreadable)
    validation = [record for record in validation if opens(record, unreadable)]  # now, and not hours into the run
    notes: dict[str, Any] = {"parts": parts, "unreadable": unreadable, "removed": removed}
    notes["fingerprint"] = _hash(fingerprint, len(unreadable)) if unreadable else fingerprint
    repeats = np.array(weights) * _balance(train, settings.balance)
    for stale in folder.glob("table-*"):
        remove_folder(stale)
    with atomic_folder(prepared) as draft:
        _write_table(draft / "train.arrow", train, repeats, tower_side)
        _write_table(draft / "validation.arrow", validation, np.ones(len(validation)), tower_side)
        write_json(draft / "images.json", ImageSet().add(train).to_json())
        write_json(draft / "corpus.json", notes)
    return prepared


def former_fingerprint(settings: DataSettings, folder: Path) -> str:
    """What release 0.1 made of the same data."""
    return _fingerprint(settings, _groups(settings, folder), former_files)[0]


def _groups(settings: DataSettings, folder: Path) -> Groups:
    return {role: _sources(settings, role, folder) for role in ("train", "validation", "evaluation")}


def _sources(settings: DataSettings, role: str, folder: Path) -> list[tuple[Source, float]]:
    sources = []
    for one in getattr(settings, role):
        path = demo.write_photographs(folder / "demo") if one.path == demo.PHOTOGRAPHS else Path(one.path)
        images, classes = (
            Path(p).expanduser().resolve() if p else None
            for p in (one.images or settings.images, one.classes or settings.classes)
        )
        found = find_labels(path.expanduser().resolve(), everywhere=role == "evaluation")
        sources += [(Source(labels, images, classes), one.weight) for labels in found]
    return list(dict.fromkeys(sources))


def _fingerprint(
    settings: DataSettings, groups: Groups, files: Callable[[Labels], list[Path]]
) -> tuple[str, dict[str, Any]]:
    """And its parts: each setting, and each label file's hash with its weight."""
    elsewhere = {*groups, "images", "classes"}
    parts, contents = settings.model_dump(exclude=elsewhere), {}
    for role, group in groups.items():
        hashes = [hash_files([*files(source.labels), *filter(None, [source.classes])]) for source, _ in group]
        pairs = list(zip(group, hashes, strict=True))
        contents[role] = [((digest, source.labels.split), weight) for (source, weight), digest in pairs]
        parts[role] = {source.labels.path.name: f"{digest:.8} x {weight}" for (source, weight), digest in pairs}
    return _hash(contents, settings.model_dump_json(exclude=elsewhere)), parts


def _split(
    settings: DataSettings, groups: Groups, unreadable: list[str]
) -> tuple[list[Record], list[float], list[Record], int]:
    """Training records with their weights, validation records, and how many records a leak removed."""
    by_weight: dict[float, list[Record]] = {}
    for source, weight in groups["train"]:
        # A test file's photographs need not be here for it to keep them out.
        records = _read_identities(source) if source.labels.split == "test" else _read(source, unreadable)
        by_weight.setdefault(weight, []).extend(records)
    weighted = _shuffled((record, weight) for weight, records in by_weight.items() for record in merge_records(records))
    given = [record for source, _ in groups["validation"] for record in _read(source, unreadable)]
    validation = [record for record in given if record["split"] == "validation"] or given
    validation = merge_records([*validation, *(record for record, _ in weighted if record["split"] == "validation")])

    held_out = ImageSet().add([*validation, *(record for record, _ in weighted if record["split"] == "test")])
    for source, _ in groups["evaluation"]:
        held_out.add(record for record in _read_identities(source) if record["split"] != "train")
    candidates = [pair for pair in weighted if pair[0]["split"] in (None, "train")]
    train = [pair for pair in candidates if pair[0] not in held_out]
    removed = len(candidates) - len(train)

    if not validation and settings.validation_share and len(train) > 1:
        count = min(max(1, int(settings.validation_share * len(train))), settings.max_validation_images)
        validation = [record for record, _ in train if record["image"]][:count]
        held_out = ImageSet().add(validation)
        train = [pair for pair in train if pair[0] not in held_out]
    if not (train := train[: settings.max_images]):
        raise DeixisError(
            f"{settings.train[0].path}: no record is left to train on; {removed} were validation or evaluation images"
        )
    validation = [record for record, _ in _shuffled((record, 1) for record in validation)][
        : settings.max_validation_images
    ]
    return [record for record, _ in train], [weight for _, weight in train], validation, removed


def _read(source: Source, unreadable: list[str]) -> list[Record]:
    """A damaged photograph costs its record alone. A fault in the labels may mean that all of them are wrong."""
    problems: list[str] = []
    records = list(source.read(problems)[1])
    if faults := [problem for problem in problems if f": {UNREADABLE}: " not in problem]:
        raise DeixisError(faults[0])
    unreadable += problems
    return records


def _read_identities(source: Source) -> list[Record]:
    """A benchmark's records, for their images alone. Each must be known by a COCO id or by its file."""
    finder = ImageFinder(source.labels.path, source.images)
    records = list(Source(source.labels, find_images=False).read()[1])
    for record in records:
        if record["image"]:
            try:
                record["image"] = str(finder.find(record["image"]))
            except DeixisError as error:
                if record["coco_id"] is None:
                    raise DeixisError(f"{record['origin']}: {error}") from None
        record["size"], record["objects"], record["chats"] = None, [], []
    return records


def _balance(records: list[Record], threshold: float) -> np.ndarray:
    """LVIS's repeat factors: an image comes as often as its rarest class asks for."""
    names = [{one["name"] for one in record["objects"]} - {None} for record in records]
    counts = Counter(name for some in names for name in some)
    return np.array([max([1, *((threshold * len(records) / counts[name]) ** 0.5 for name in some)]) for some in names])


def _write_table(path: Path, records: list[Record], repeats: np.ndarray, tower_side: int) -> None:
    counts = dict.fromkeys(count_available(new_record("", None), tower_side), datasets.Value("int32"))
    features = datasets.Features(**SCHEMA, repeats=datasets.Value("float64"), available=counts)
    with ArrowWriter(features=features, path=str(path), writer_batch_size=2000) as writer:
        for record, repeat in zip(records, repeats, strict=True):
            writer.write({**record, "repeats": repeat, "available": count_available(record, tower_side)})
        writer.finalize()


def _shuffled(weighted: Iterable[tuple[Record, float]]) -> list[tuple[Record, float]]:
    """An order that depends on neither the seed nor where the files lie."""
    return sorted(
        weighted, key=lambda pair: _hash(Path(pair[0]["image"]).name if pair[0]["image"] else pair[0]["chats"])
    )


def _hash(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
