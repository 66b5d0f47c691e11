"""A field's folder."""

import json
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from deixis.model import hub
from deixis.model.config import Settings, parse
from deixis.model.errors import DeixisError, blame
from deixis.model.field.camera import Camera
from deixis.model.field.captions import CAPTIONS, FieldRegion
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.gaussians import Gaussians
from deixis.model.field.image_embedder import ImageEmbedder
from deixis.model.field.relevancy import Calibration, Channel
from deixis.model.files import atomic_folder, read_versioned_json, write_json, write_text
from deixis.model.tensors import TensorReader, write_tensors

if TYPE_CHECKING:
    from deixis.model.field.language_field import LanguageField

FORMAT_VERSION = 1
_Four = tuple[float, float, float, float]


class _StoredCamera(Settings):
    width: PositiveInt
    height: PositiveInt
    fx: PositiveFloat
    fy: PositiveFloat
    cx: float
    cy: float
    world_to_camera: tuple[_Four, _Four, _Four, _Four]
    distortion: tuple[float, float, float, float, float]


class _Description(Settings):
    """Keys at their defaults are not written, so that release 0.1 opens a field that uses none of them."""

    format_version: int
    embedder: str
    regions: list[FieldRegion]
    cameras: dict[str, _StoredCamera] = Field(min_length=1)
    calibration: Calibration = Calibration()
    image_embedder: str | None = None
    image_calibration: Calibration = Calibration()
    held_out: tuple[str, ...] = ()


def read_field(folder: Path) -> dict[str, Any]:
    """The arguments of `LanguageField`."""
    path = folder / "field.json"
    about = parse(_Description, read_versioned_json(path, FORMAT_VERSION), path)
    stored = TensorReader(folder, "field")
    try:
        gaussians = Gaussians(*(stored[part.name] for part in fields(Gaussians)))
        members, weights, embeddings = stored["members"], stored["weights"], stored["embeddings"]
        looks = stored["image_embeddings"] if about.image_embedder else embeddings
    except KeyError as name:
        raise DeixisError(f"{folder}: the tensor {name} is missing") from None
    regions, lengths = len(about.regions), {len(one) for one in (*vars(gaussians).values(), members, weights)}
    if {len(embeddings), len(looks)} != {regions} or len(lengths) > 1 or ((members < 0) | (members >= regions)).any():
        raise DeixisError(f"{path}: it does not fit the tensors beside it")

    captions = Channel(embeddings, TextEmbedder(hub.locate(about.embedder, folder, folder)), about.calibration)
    image = None
    if about.image_embedder:
        image = Channel(looks, ImageEmbedder(hub.locate(about.image_embedder, folder, folder)), about.image_calibration)
    with blame(path):
        cameras = {name: Camera.from_json(camera.model_dump()) for name, camera in about.cameras.items()}
    parts = {"gaussians": gaussians, "members": members, "weights": weights, "regions": about.regions}
    return parts | {"cameras": cameras, "captions": captions, "image": image, "held_out": about.held_out}


def write_field(field: "LanguageField", folder: Path) -> None:
    with atomic_folder(folder) as draft:
        cameras = {name: camera.to_json() for name, camera in field.cameras.items()}
        about: dict[str, Any] = {"regions": field.regions, "cameras": cameras, "held_out": field.held_out}
        tables: dict[str, Tensor] = {"members": field.members, "weights": field.weights}
        for prefix, channel in (("", field.captions), ("image_", field.image)):
            if channel:
                source = hub.bundle(channel.embedder.source, draft / f"{prefix}embedder")
                about[f"{prefix}embedder"] = f"./{prefix}embedder" if hub.is_local(source) else source
                about[f"{prefix}calibration"], tables[f"{prefix}embeddings"] = channel.calibration, channel.embeddings
        description = _Description(format_version=FORMAT_VERSION, **about)
        write_json(draft / "field.json", description.model_dump(exclude_defaults=True))
        write_tensors(draft, "field", (vars(field.gaussians) | tables).items())
        write_text(draft / CAPTIONS, "".join(_caption_line(field, index) for index in range(len(field.regions))))


def _caption_line(field: "LanguageField", index: int) -> str:
    centre = [round(value, 3) for value in field.extent(index)[0]] if len(field.gaussians_of(index)) else None
    return (
        json.dumps({"region": index, **field.regions[index].model_dump(), "center": centre}, ensure_ascii=False) + "\n"
    )
