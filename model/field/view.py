"""One posed photograph of a scene. Its files are read when asked for, so a scene of any length fits in memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.camera import Camera
from deixis.model.field.work_folder import digest
from deixis.model.files import hash_files
from deixis.model.image import Size, load_image, open_image
from deixis.model.nets.sampler import farthest_points

_MILLIMETRE = 1e-3
_GAP_PIXELS = 2.5


@dataclass(frozen=True)
class DepthMap:
    camera: Camera
    depth: Tensor  # [height, width] along z; 0 where it is unknown
    colours: Tensor  # uint8 [height, width, 3]


@dataclass(frozen=True)
class View:
    name: str
    camera: Camera
    image_path: Path
    depth_path: Path | None  # 16-bit millimetres along z; 0 is no reading

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.name, self.camera.to_json(), hash_files(filter(None, (self.image_path, self.depth_path))))

    def image(self) -> Image.Image:
        image = load_image(self.image_path)
        if image.size != self.camera.size:
            raise DeixisError(
                f"{self.image_path}: it is {image.size} pixels as displayed, but its camera is {self.camera.size}"
            )
        return image

    def undistorted(self, longest_side: int) -> tuple[Camera, np.ndarray]:
        """A reduced camera with no lens, and what it would have seen as uint8 [height, width, 3]."""
        camera = self.camera.reduced(longest_side)
        plain, colours = replace(camera, distortion=(0, 0, 0, 0, 0)), np.array(self.image().resize(camera.size))
        if any(camera.distortion):
            pixels = torch.ones(camera.height, camera.width).nonzero().flip(1).double() + 0.5
            sources = camera.project(plain.unproject(pixels, torch.ones(len(pixels))))[0] / torch.tensor(camera.size)
            grid = (2 * sources - 1).view(1, camera.height, camera.width, 2).float()
            picture = torch.from_numpy(colours).permute(2, 0, 1)[None].float()
            moved = F.grid_sample(picture, grid, padding_mode="border", align_corners=False)
            colours = moved[0].permute(1, 2, 0).round().byte().contiguous().numpy()
        return plain, colours

    def depth_map(self, longest_side: int) -> DepthMap:
        camera = self.camera.reduced(longest_side)
        return DepthMap(camera, self.depth(camera.size), torch.from_numpy(np.array(self.image().resize(camera.size))))

    def depth(self, size: Size) -> Tensor:
        """[height, width] in metres at `size`; 0 where there is no reading."""
        if self.depth_path is None:
            return torch.zeros(size[::-1])
        with open_image(self.depth_path) as file:
            if not file.mode.startswith("I"):
                raise DeixisError(f"depth is a 16-bit image in millimetres, not of mode {file.mode}")
            # A phone's depth has fewer pixels than its colour, but must show the same view.
            if not self.camera.has_shape_of(file.size):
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
