"""One posed photograph of a scene. Its files are read when asked for, so a scene of any length fits in memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.camera import Camera
from deixis.model.image import Size, load_image, open_image
from deixis.model.nets.sampler import farthest_points

_MILLIMETRE = 1e-3
_GAP_PIXELS = 2.5


@dataclass(frozen=True)
class View:
    name: str
    camera: Camera
    image_path: Path
    depth_path: Path | None  # 16-bit millimetres along z; 0 is no reading

    def image(self) -> Image.Image:
        image = load_image(self.image_path)
        if image.size != self.camera.size:
            raise DeixisError(
                f"{self.image_path}: it is {image.size} pixels as displayed, but its camera is {self.camera.size}"
            )
        return image

    def depth(self, size: Size) -> Tensor:
        """[height, width] in metres at `size`; 0 where there is no reading."""
        if self.depth_path is None:
            return torch.zeros(size[::-1])
        with open_image(self.depth_path) as file:
            if not file.mode.startswith("I"):
                raise DeixisError(f"depth is a 16-bit image in millimetres, not of mode {file.mode}")
            # A phone's depth has fewer pixels than its colour, but must show the same view.
            if abs(file.width / file.height * self.camera.height / self.camera.width - 1) > 0.02:
                raise DeixisError(f"its shape {file.size} does not match {self.camera.size}")
            depth = np.asarray(file).astype(np.float32) * _MILLIMETRE
        # Depth carried over from another sensor has thin gaps between its readings.
        distance, nearest = ndimage.distance_transform_edt(depth == 0, return_indices=True)
        depth = np.where(distance <= _GAP_PIXELS, depth[tuple(nearest)], 0)
        return torch.from_numpy(np.array(Image.fromarray(depth).resize(size, Image.Resampling.NEAREST)))


def spread_views(views: list[View], count: int) -> list[View]:
    """Up to `count` views whose positions and directions differ the most, starting from the most central."""
    poses = np.linalg.inv(np.stack([view.camera.world_to_camera for view in views]))
    positions = poses[:, :3, 3] - poses[:, :3, 3].mean(0)
    where = np.hstack([positions / max(np.abs(positions).max(), 1e-9), poses[:, :3, 2]])
    order = np.linalg.norm(where - where.mean(0), axis=1).argsort(kind="stable")
    chosen = order[farthest_points(where[order][None], min(count, len(views)))[0]]
    return [views[index] for index in np.unique(chosen)]
