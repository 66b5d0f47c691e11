"""Telling what kind of scene a path holds, and reading it."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, PositiveInt

from deixis.data.images import list_images
from deixis.data.nerfstudio import read_nerfstudio
from deixis.data.scene_photographs import PhotographFolder, require_sound
from deixis.model.config import parse
from deixis.model.errors import DeixisError, blame
from deixis.model.field.camera import Camera
from deixis.model.field.scene import Scene, named_by_file
from deixis.model.field.work_folder import WorkFolder
from deixis.model.files import hash_files, read_json

_MODEL_PLACES = ("sparse/0", "sparse", "colmap/sparse/0", ".")
_MIN_PHOTOGRAPHS = 3
_Three = tuple[float, float, float]


class _TrainedCamera(BaseModel):
    """An entry of the `cameras.json` that 3DGS writes. Its pose is camera to world, in OpenCV's frame."""

    img_name: str
    width: PositiveInt
    height: PositiveInt
    position: _Three
    rotation: tuple[_Three, _Three, _Three]
    fx: float
    fy: float


def read_scene(path: Path, work: WorkFolder, images: str | None = None, splat: str | None = None) -> Scene:
    """`images` is the folder of photographs, and `splat` trained Gaussians in the same world frame as the cameras."""
    trained = _find_splat(Path(splat).expanduser()) if splat else None
    if splat and not trained:
        raise DeixisError(f"{splat}: neither a ply file nor a 3DGS output folder")
    scene = _read(path, work, Path(images).expanduser() if images else None, trained)
    return replace(scene, splat=trained or scene.splat)


def _read(path: Path, work: WorkFolder, images: Path | None, trained: Path | None) -> Scene:
    if not path.exists():
        raise DeixisError(f"{path}: no such file or folder")
    if path.is_file() and path.name == "cameras.json":
        path = path.parent
    elif path.suffix.lower() == ".json" or (path / "transforms.json").exists():
        if images:
            raise DeixisError(f"{path}: a nerfstudio scene names its own photographs, so it takes no folder of them")
        return read_nerfstudio(path)
    for model in (path / place for place in _MODEL_PLACES):
        if any((model / f"cameras.{suffix}").exists() for suffix in ("bin", "txt")):
            from deixis.data.colmap import read_colmap  # pycolmap is large, and most other scenes do without it

            nearby = (folder / "images" for folder in (path, *path.resolve().parents[:2]))
            scene = read_colmap(model, images or next(filter(Path.is_dir, nearby), path))
            return replace(scene, splat=_find_splat(path))
    if splat := _find_splat(path) or trained:
        return _read_trained(path, splat, images)
    return _pose(path, work)


def _find_splat(path: Path) -> Path | None:
    """The file itself, or the last that training wrote into a folder."""
    if path.is_file():
        return path if path.suffix.lower() == ".ply" else None
    saved = path.glob("point_cloud/iteration_*/point_cloud.ply")
    return max(saved, key=lambda one: int(re.sub(r"\D", "", one.parent.name) or 0), default=None)


def _read_trained(path: Path, splat: Path, images: Path | None) -> Scene:
    folders = [path] if path.is_dir() else path.resolve().parents[:3]
    listing = next(filter(Path.is_file, (folder / "cameras.json" for folder in folders)), None)
    if listing is None:
        raise DeixisError(
            f"{splat}: no cameras.json comes with it. Give the scene that it was trained on, and the ply as --splat"
        )
    entries = read_json(listing)
    if not entries or not isinstance(entries, list):
        raise DeixisError(f"{listing}: not a list of cameras")
    photographs, views = PhotographFolder(images or listing.with_name("images")), []
    for number, entry in enumerate(entries, start=1):
        one = parse(_TrainedCamera, entry, f"{listing}: camera {number}")
        matrix, turn = np.eye(4), np.array(one.rotation).T
        matrix[:3] = np.c_[turn, -turn @ one.position]
        with blame(f"{listing}: image {one.img_name}"):
            camera = Camera(one.width, one.height, one.fx, one.fy, one.width / 2, one.height / 2, matrix)
            views.append(photographs.view(one.img_name, require_sound(camera)))
    return Scene(named_by_file(views), splat=splat)


def _pose(path: Path, work: WorkFolder) -> Scene:
    folder = path / "images" if (path / "images").is_dir() else path
    # The pictures that an earlier build left in the folder are not of the scene.
    others = [marker.parent for marker in folder.rglob("field_work.json")]
    photographs = [one for one in list_images(folder) if not any(map(one.is_relative_to, others))]
    if len(photographs) < _MIN_PHOTOGRAPHS:
        raise DeixisError(
            f"{path}: not a scene. It has no transforms.json, COLMAP model or 3DGS output, "
            f"and {len(photographs)} photographs are too few to pose"
        )
    from deixis.data.colmap import pose_photographs, read_colmap

    def pose(model: Path) -> None:
        print(f"field poses: running COLMAP on {len(photographs):,} photographs", file=sys.stderr)
        pose_photographs(folder, photographs, model)

    names = [one.relative_to(folder).as_posix() for one in photographs]
    scene = read_colmap(work.folder("poses", [names, hash_files(photographs)], pose), folder)
    if left := sorted(set(photographs) - {view.image_path for view in scene}):
        print(f"field poses: {len(left):,} photographs could not be posed, the first being {left[0]}", file=sys.stderr)
    return scene
