"""Joining a stored camera to its photograph, which may be renamed, reduced or turned by EXIF."""

from pathlib import Path, PurePosixPath

import numpy as np

from deixis.data.images import IMAGE_SUFFIXES, list_images, read_header
from deixis.model.errors import DeixisError
from deixis.model.field.camera import Camera
from deixis.model.field.view import View

# By EXIF orientation: the displayed x and y, from the stored ones.
_TURNS = {
    2: [[-1, 0], [0, 1]],
    3: [[-1, 0], [0, -1]],
    4: [[1, 0], [0, -1]],
    5: [[0, 1], [1, 0]],
    6: [[0, -1], [1, 0]],
    7: [[0, -1], [-1, 0]],
    8: [[0, 1], [-1, 0]],
}


class PhotographFolder:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise DeixisError(f"{folder}: no such folder; --images or field.images names the folder of photographs")
        self.folder = folder
        self._by_stem = {_stem(path.relative_to(folder).as_posix()): path for path in list_images(folder)}

    def view(self, name: str, camera: Camera) -> View:
        """`camera` is of the pixels as stored, as COLMAP's are, unless only the displayed ones have its shape."""
        name = name.replace("\\", "/")
        path = self.folder / name if (self.folder / name).is_file() else self._by_stem.get(_stem(name))
        if path is None:
            raise DeixisError(f"it is not in {self.folder}; --images or field.images names the folder of photographs")
        size, orientation = read_header(path)
        choices = [_turned(camera, np.array(_TURNS[orientation]))] if orientation in _TURNS else []
        for one in (*choices, camera):
            if one.has_shape_of(size):
                return View(name, one.resized(*size), path, None)
        raise DeixisError(f"{path} is {size} pixels as displayed, but its camera is {camera.size}")


def require_sound(camera: Camera) -> Camera:
    numbers = [camera.fx, camera.fy, camera.cx, camera.cy, *camera.distortion, *camera.world_to_camera.flat]
    if not np.isfinite(numbers).all() or min(camera.fx, camera.fy) <= 0:
        raise DeixisError("its camera has a value that is not finite, or a focal length that is not positive")
    turn = camera.world_to_camera[:3, :3]
    if not np.allclose(turn.T @ turn, np.eye(3), atol=1e-2):
        raise DeixisError("its pose is not a rotation and a translation")
    return camera


def _stem(name: str) -> str:
    path = PurePosixPath(name.lower())
    return str(path.with_suffix("") if path.suffix in IMAGE_SUFFIXES else path)


def _turned(camera: Camera, turn: np.ndarray) -> Camera:
    half, matrix = np.array(camera.size) / 2, camera.world_to_camera.copy()
    matrix[:2] = turn @ matrix[:2]
    (width, height), (fx, fy) = (abs(turn) @ camera.size).tolist(), (abs(turn) @ [camera.fx, camera.fy]).tolist()
    cx, cy = (turn @ ([camera.cx, camera.cy] - half) + abs(turn) @ half).tolist()
    k1, k2, p1, p2, k3 = camera.distortion
    p2, p1 = (turn @ [p2, p1]).tolist()
    return Camera(width, height, fx, fy, cx, cy, matrix, (k1, k2, p1, p2, k3))
