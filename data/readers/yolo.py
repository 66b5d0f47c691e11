"""YOLO: a text file for each image, whose lines are a class and a box or a polygon, in shares of the image."""

from pathlib import Path

from deixis.data.images import list_images
from deixis.data.readers.reading import Reading, fit_box, mark_absent, numbers, outside_runs, polygon_object, split_of
from deixis.data.records import LabelledObject, Record, clean, new_object, size_of
from deixis.model.config import parse_yaml
from deixis.model.errors import DeixisError
from deixis.model.files import read_text

NAME_LISTS = ("classes.txt", "obj.names")
_NOT_LABELS = {*NAME_LISTS, "train.txt", "val.txt", "valid.txt", "test.txt", "license.txt"}
_SLACK = 0.02  # exporters round a little past the edges


def label_files(folder: Path) -> list[Path]:
    files = outside_runs(folder, (path for path in folder.rglob("[!.]*") if path.suffix.lower() == ".txt"))
    return sorted(p for p in files if p.name.lower() not in _NOT_LABELS and not p.name.lower().startswith("readme"))


def name_list(folder: Path) -> list[str]:
    paths = (place / name for place in (folder, folder / "labels") for name in NAME_LISTS)
    path = next((path for path in paths if path.is_file()), None)
    names = [clean(line) for line in read_text(path).splitlines() if line.strip()] if path else []
    if path and not names:
        raise DeixisError(f"{path}: it names no class")
    return names


def read_yolo(reading: Reading, _content: None) -> list[Record]:
    folder = reading.path if reading.path.is_dir() else reading.path.parent
    names = _class_names(folder)
    photographs = {_key(path, folder): path for path in outside_runs(folder, list_images(folder))}
    labelled = {_key(path, folder): path for path in label_files(folder)}
    records = []
    # A photograph with no file is background, as YOLO takes it.
    for key in sorted(labelled.keys() | photographs.keys()):
        path, record = labelled.get(key) or photographs[key], None
        with reading.entry("image", path) as origin:
            name = str(photographs[key].absolute()) if key in photographs else _find(reading, path, folder)
            record = reading.record(origin, name, sized=True)
            record["split"] = split_of(path.relative_to(folder).parent)
            records.append(record)
        for number, line in enumerate(read_text(path).splitlines() if record and key in labelled else [], start=1):
            if record and line.strip():
                with reading.entry(f"line {number}", path):
                    record["objects"].append(_read_line(reading, line, names, record))
    return mark_absent(records)


def _key(path: Path, folder: Path) -> tuple[str, ...]:
    return tuple(
        part
        for part in str(path.relative_to(folder).with_suffix("")).lower().split("/")
        if part not in ("images", "labels")
    )


def _find(reading: Reading, labels: Path, folder: Path) -> str:
    """The photograph for labels whose own folder lacks it."""
    stem = "/".join(part for part in labels.relative_to(folder).with_suffix("").parts if part != "labels")
    return reading.any_suffix(stem)


def _class_names(folder: Path) -> dict[int, str]:
    for path in sorted(
        path
        for place in (folder, folder.parent)
        if place == folder or folder.name == "labels"
        for path in place.glob("*.y*ml")
    ):
        content = parse_yaml(read_text(path), path)
        if isinstance(content, dict) and isinstance(names := content.get("names"), list | dict):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(numbers([str(index)])[0]): str(name) for index, name in pairs}
        if path.name == "data.yaml":
            raise DeixisError(f"{path}: it has no list of names")
    return dict(enumerate(name_list(folder) or name_list(folder.parent)))


def _read_line(reading: Reading, line: str, names: dict[int, str], record: Record) -> LabelledObject:
    (index, *_), values, size = (fields := numbers(line.split())), fields[1:], size_of(record)
    if index < 0 or index % 1 or len(values) < 4 or len(values) % 2:
        raise DeixisError(
            "expected a class number, then centre x, centre y, width and height, or a polygon's x, y pairs"
        )
    if values.min() < -_SLACK or values.max() > 1 + _SLACK:
        raise DeixisError("coordinates are shares of the image, from 0 to 1")
    name, points = reading.class_name(int(index), names), values.reshape(-1, 2) * size
    if len(points) > 2:
        return polygon_object(name, points, size)
    return new_object(name, fit_box([*(points[0] - points[1] / 2), *(points[0] + points[1] / 2)], size))
