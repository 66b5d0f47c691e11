"""What a field is asked: LERF-OVS's labels, and files of further queries."""

from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from deixis.data.readers.reading import Text
from deixis.eval.field.protocol import fill_polygon
from deixis.model.config import Settings, parse
from deixis.model.errors import DeixisError, blame
from deixis.model.files import read_json
from deixis.model.image import Size
from deixis.model.limits import require_pixels

_Pixel = Annotated[float, Field(ge=-1e6, le=1e6)]
_Box = tuple[_Pixel, _Pixel, _Pixel, _Pixel]
_Polygon = Annotated[list[tuple[_Pixel, _Pixel]], Field(min_length=1)]


class _Object(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    category: Annotated[str, Field(pattern=r"\S")]
    segmentation: _Polygon
    bbox: _Box


class _Info(BaseModel):
    name: Text
    width: PositiveInt
    height: PositiveInt


class _Frame(BaseModel):
    info: _Info
    objects: list[_Object]


class _Present(Settings):
    name: Text
    long: Text | None = None
    boxes: dict[str, Annotated[list[_Box], Field(min_length=1)]] = {}  # noqa: RUF012  # by frame


class _Queries(Settings):
    model_labelled: bool = False
    size: tuple[PositiveInt, PositiveInt] | None = None  # of the frames that have boxes
    present: list[_Present] = []  # noqa: RUF012
    absent: list[Text] = []  # noqa: RUF012


@dataclass(frozen=True)
class Target:
    """One query in one frame."""

    frame: str
    size: Size
    text: str
    boxes: list[_Box]
    polygons: list[list[tuple[float, float]]] = field(default_factory=list)
    is_long: bool = False

    def mask(self) -> np.ndarray:
        return np.any([fill_polygon(points, self.size) for points in self.polygons], axis=0)


@dataclass(frozen=True)
class Questions:
    targets: list[Target]
    absent: list[str]
    model_labelled: bool

    @property
    def frames(self) -> dict[str, Size]:
        return {target.frame: target.size for target in self.targets}


def read_questions(labels: Path | None, queries: str | None) -> Questions:
    """`labels` is a folder of LERF-OVS's files. `queries` is a file, or the name of one that comes with Deixis."""
    targets = _read_labels(labels) if labels else []
    path = _find_queries(queries) if queries else None
    more = parse(_Queries, read_json(path), path) if path else _Queries()
    for one in more.present:
        with blame(f"{path}: {one.name}"):
            if one.boxes:
                if not more.size:
                    raise DeixisError("boxes need the frames' size")
                require_pixels(*more.size)
                targets += [Target(frame, more.size, one.name, boxes) for frame, boxes in one.boxes.items()]
            if not (named := [target for target in targets if target.text == one.name and not target.is_long]):
                raise DeixisError("it has no boxes, and no label in --data has that name")
        targets += [replace(target, text=one.long, is_long=True) for target in named if one.long]
    if not targets:
        raise DeixisError("nothing is labelled: give LERF-OVS's labels as --data, or --queries that have boxes")
    return Questions(sorted(targets, key=lambda target: target.frame), more.absent, more.model_labelled)


def _find_queries(name: str) -> Path:
    shipped = {path.stem.removeprefix("queries_"): path for path in Path(str(files("deixis.data"))).glob("queries_*")}
    if not Path(name).is_file() and name not in shipped:
        raise DeixisError(f"no queries {name!r}: give a JSON file or one of {', '.join(sorted(shipped))}")
    return Path(name) if Path(name).is_file() else shipped[name]


def _read_labels(folder: Path) -> list[Target]:
    folder = folder / "label" if (folder / "label").is_dir() else folder
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".json")
    if not paths:
        raise DeixisError(f"{folder}: it holds no label files; give one scene's folder, such as label/teatime")
    targets = []
    for path in paths:
        frame = parse(_Frame, read_json(path), path)
        size = frame.info.width, frame.info.height
        with blame(path):
            require_pixels(*size)
        for text in dict.fromkeys(one.category for one in frame.objects):
            named = [one for one in frame.objects if one.category == text]
            boxes, polygons = [one.bbox for one in named], [one.segmentation for one in named]
            targets.append(Target(frame.info.name, size, text, boxes, polygons))
    return targets
