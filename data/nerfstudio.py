"""A nerfstudio `transforms.json`, with or without depth and sparse points."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from deixis.model.config import parse
from deixis.model.errors import DeixisError, blame
from deixis.model.field.camera import Camera
from deixis.model.field.ply import read_points
from deixis.model.field.scene import Scene, named_by_file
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


def read_nerfstudio(scene: Path) -> Scene:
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
    views, cloud = named_by_file(views), content.get("ply_file_path")
    if not cloud or any(view.depth_path for view in views):
        return Scene(views)
    with blame(f"{path}: ply_file_path"):
        return Scene(views, read_points(_existing(path.parent, str(cloud))))


def _read_view(frame: _Frame, folder: Path) -> View:
    pose = np.vstack([frame.transform_matrix[:3], [0, 0, 0, 1]]) @ _TO_OPENCV
    if not np.allclose(pose[:3, :3].T @ pose[:3, :3], np.eye(3), atol=1e-2):
        raise DeixisError("transform_matrix is not a rotation and a translation")
    lens = frame.k1, frame.k2, frame.p1, frame.p2, frame.k3
    camera = Camera(frame.w, frame.h, frame.fl_x, frame.fl_y, frame.cx, frame.cy, np.linalg.inv(pose), lens)
    image = _existing(folder, frame.file_path)
    depth = _existing(folder, frame.depth_file_path) if frame.depth_file_path else None
    return View(frame.file_path, camera, image, depth)


def _existing(folder: Path, name: str) -> Path:
    path = folder / name.replace("\\", "/")
    if not path.is_file():
        raise DeixisError(f"{path} does not exist")
    return path
