"""A nerfstudio `transforms.json` whose frames have depth."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from deixis.model.config import parse
from deixis.model.errors import DeixisError, blame
from deixis.model.field.camera import Camera
from deixis.model.field.view import View
from deixis.model.files import read_json

_Four = tuple[float, float, float, float]
_TO_OPENCV = np.diag([1.0, -1.0, -1.0, 1.0])  # nerfstudio's cameras have y up and z backward


class _Frame(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    file_path: str
    depth_file_path: str | None = None
    transform_matrix: tuple[_Four, _Four, _Four] | tuple[_Four, _Four, _Four, _Four]
    camera_model: Literal["OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL"] = "OPENCV"
    w: PositiveInt
    h: PositiveInt
    fl_x: PositiveFloat
    fl_y: PositiveFloat
    cx: float
    cy: float
    k1: float = 0
    k2: float = 0
    k3: float = 0
    p1: float = 0
    p2: float = 0


def read_nerfstudio(scene: Path) -> list[View]:
    """The views in name order. `scene` is the folder or its JSON file."""
    path = scene / "transforms.json" if scene.is_dir() else scene
    content = read_json(path)
    frames = content.get("frames") if isinstance(content, dict) else None
    if not frames or not isinstance(frames, list) or not all(isinstance(frame, dict) for frame in frames):
        raise DeixisError(f"{path}: not a nerfstudio scene, as it lists no frames")
    views = []
    for number, entry in enumerate(frames, start=1):
        where = f"{path}: frame {number}"
        frame = parse(_Frame, content | entry, where)
        with blame(where):
            views.append(_read_view(frame, path.parent))
    if not any(view.depth_path for view in views):
        raise DeixisError(f"{path}: no frame has a depth_file_path; a field needs depth")
    # Rigs repeat file names in a folder for each camera.
    if len({view.name for view in views}) < len(views):
        views = [
            View(entry["file_path"], v.camera, v.image_path, v.depth_path)
            for entry, v in zip(frames, views, strict=True)
        ]
    return sorted(views, key=lambda view: view.name)


def _read_view(frame: _Frame, folder: Path) -> View:
    pose = np.vstack([frame.transform_matrix[:3], [0, 0, 0, 1]]) @ _TO_OPENCV
    if not np.allclose(pose[:3, :3].T @ pose[:3, :3], np.eye(3), atol=1e-2):
        raise DeixisError("transform_matrix is not a rotation and a translation")
    lens = frame.k1, frame.k2, frame.p1, frame.p2, frame.k3
    camera = Camera(frame.w, frame.h, frame.fl_x, frame.fl_y, frame.cx, frame.cy, np.linalg.inv(pose), lens)
    image = _existing(folder, frame.file_path)
    return View(image.name, camera, image, _existing(folder, frame.depth_file_path) if frame.depth_file_path else None)


def _existing(folder: Path, name: str) -> Path:
    path = folder / name.replace("\\", "/")
    if not path.is_file():
        raise DeixisError(f"{path} does not exist")
    return path
