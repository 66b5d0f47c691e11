"""A field's folder."""

import json
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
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
_SHAPES: dict[str, tuple[str | int, ...]] = {
    **{name: ("Gaussians", width) for name, width in {"means": 3, "scales": 3, "rotations": 4, "colours": 3}.items()},
    **{name: ("Gaussians", "few") for name in ("members", "weights")},
    **{"opacities": ("Gaussians",), "embeddings": ("regions", "width")},
}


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
    format_version: int
    embedder: str
    regions: list[FieldRegion]
    cameras: dict[str, _StoredCamera] = Field(min_length=1)
    calibration: Calibration = Calibration()
    image_embedder: str | None = None
    image_calibration: Calibration = Calibration()
    held_out: tuple[str, ...] = ()
    caption_share: float = Field(default=0.5, ge=0, le=1)


def read_field(folder: Path) -> dict[str, Any]:
    """The arguments of `LanguageField`."""
    path = folder / "field.json"
    for file in (path, *folder.glob("field-*"), folder / CAPTIONS):
        if not file.resolve().is_relative_to(folder.resolve()):
            raise DeixisError(f"{file}: it is a link that leads outside the field's folder")
    about = parse(_Description, read_versioned_json(path, FORMAT_VERSION), path)
    with blame(path):
        stored = _checked(dict(TensorReader(folder, "field")), about)
        cameras = {name: Camera.from_json(camera.model_dump()) for name, camera in about.cameras.items()}
    text, image = TextEmbedder(hub.locate(about.embedder, folder, folder)), None
    looks = ImageEmbedder(hub.locate(about.image_embedder, folder, folder)) if about.image_embedder else None
    with blame(path):
        captions = Channel(stored["embeddings"], text, about.calibration)
        if looks:
            image = Channel(stored["image_embeddings"], looks, about.image_calibration)
    return {
        "gaussians": Gaussians(*(stored[part.name] for part in fields(Gaussians))),
        **{name: stored.get(name) for name in ("members", "weights", "sightings")},
        **{name: getattr(about, name) for name in ("regions", "held_out", "caption_share")},
        **{"cameras": cameras, "captions": captions, "image": image},
    }


def _checked(stored: dict[str, Tensor], about: _Description) -> dict[str, Tensor]:
    """In the number formats that a field works in."""
    sizes = {"regions": len(about.regions)}
    shapes = _SHAPES | ({"image_embeddings": ("regions", "image width")} if about.image_embedder else {})
    for name, axes in (shapes | ({"sightings": ("regions",)} if "sightings" in stored else {})).items():
        if name not in stored:
            raise DeixisError(f"the tensor {name} is missing")
        tensor = stored[name] = stored[name].int() if name in ("members", "sightings") else stored[name].float()
        given = zip(axes, tensor.shape, strict=False)
        wanted = tuple(sizes.setdefault(axis, size) if isinstance(axis, str) else axis for axis, size in given)
        if tensor.ndim != len(axes) or tensor.shape != wanted or not tensor.numel() or not tensor.isfinite().all():
            raise DeixisError(f"it does not fit the tensor {name} beside it, or that is damaged")
    if stored["members"].min() < 0 or stored["members"].max() >= len(about.regions):
        raise DeixisError("it does not fit the tensor members beside it")
    return stored


def write_field(field: "LanguageField", folder: Path) -> None:
    with atomic_folder(folder) as draft:
        cameras = {name: camera.to_json() for name, camera in field.cameras.items()}
        about: dict[str, Any] = {"regions": field.regions, "cameras": cameras, "held_out": field.held_out}
        # These two are most of the size, besides the geometry.
        members = field.members.to(torch.int16 if len(field.regions) < 2**15 else torch.int32)
        tables = {"members": members, "weights": field.weights.half()}
        tables |= {} if field.sightings is None else {"sightings": field.sightings}
        for prefix, channel in (("", field.captions), ("image_", field.image)):
            if channel:
                source = hub.bundle(channel.embedder.source, draft / f"{prefix}embedder")
                about[f"{prefix}embedder"] = f"./{prefix}embedder" if hub.is_local(source) else source
                about[f"{prefix}calibration"], tables[f"{prefix}embeddings"] = channel.calibration, channel.embeddings
        description = _Description(format_version=FORMAT_VERSION, caption_share=field.caption_share, **about)
        write_json(draft / "field.json", description.model_dump(exclude_defaults=True))
        write_tensors(draft, "field", (vars(field.gaussians) | tables).items())
        write_text(draft / CAPTIONS, "".join(_caption_line(field, index) for index in range(len(field.regions))))


def _caption_line(field: "LanguageField", index: int) -> str:
    centre = [round(value, 3) for value in field.extent(index)[0]] if len(field.gaussians_of(index)) else None
    texts = field.regions[index].model_dump(exclude={"corrected"})
    return json.dumps({"region": index, **texts, "center": centre}, ensure_ascii=False) + "\n"
