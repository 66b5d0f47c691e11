"""A camera in OpenCV's frame: x right, y down, z forward. The top left pixel's centre is (0.5, 0.5)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deixis.model.limits import require_pixels


@dataclass(frozen=True, eq=False)
class Camera:
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    world_to_camera: np.ndarray  # [4, 4]
    distortion: tuple[float, ...] = (0, 0, 0, 0, 0)  # k1, k2, p1, p2, k3

    def __post_init__(self) -> None:
        require_pixels(self.width, self.height)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Camera":
        return replace(cls(**content), world_to_camera=np.array(content["world_to_camera"]))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"world_to_camera": self.world_to_camera.tolist()}

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def pose(self) -> np.ndarray:
        """Camera to world, [4, 4]. Its columns are right, down, forward and the camera's position."""
        return np.linalg.inv(self.world_to_camera)

    @property
    def intrinsics(self) -> np.ndarray:
        """[3, 3], without the lens."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def has_shape_of(self, size: tuple[int, int]) -> bool:
        """Whether a picture of `size` can be this view with more or fewer pixels."""
        return abs(size[0] / size[1] * self.height / self.width - 1) <= 0.02

    def reduced(self, longest_side: int) -> "Camera":
        """The same view with fewer pixels."""
        return self.resized(*(max(1, round(side * min(1, longest_side / max(self.size)))) for side in self.size))

    def resized(self, width: int, height: int) -> "Camera":
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def to_camera(self, points: Tensor) -> Tensor:
        """World points [n, 3] in this camera's frame."""
        matrix = points.new_tensor(self.world_to_camera)
        return points @ matrix[:3, :3].T + matrix[:3, 3]

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """World points [n, 3] to pixels [n, 2] as x, y, and depths [n] along z."""
        local = self.to_camera(points)
        plane = local[:, :2] / local[:, 2:].clamp_min(1e-9)
        # Far outside the picture the lens polynomial would fold points back in.
        limit = 1.5 * max(self.width / self.fx, self.height / self.fy) / 2
        plane = plane + self._lens_shift(plane.clamp(-limit, limit)) if any(self.distortion) else plane
        return plane * plane.new_tensor([self.fx, self.fy]) + plane.new_tensor([self.cx, self.cy]), local[:, 2]

    def sees(self, points: Tensor) -> Tensor:
        """bool [n]: which world points fall in the picture, whatever stands in front of them."""
        pixels, depths = self.project(points)
        return (depths > 0) & ((pixels >= 0) & (pixels < torch.tensor(self.size))).all(1)

    def unproject(self, pixels: Tensor, depths: Tensor) -> Tensor:
        """The inverse of `project`."""
        plane = seen = (pixels - pixels.new_tensor([self.cx, self.cy])) / pixels.new_tensor([self.fx, self.fy])
        for _ in range(10 if any(self.distortion) else 0):
            plane = seen - self._lens_shift(plane)
        matrix = pixels.new_tensor(self.pose)
        return torch.cat([plane * depths[:, None], depths[:, None]], 1) @ matrix[:3, :3].T + matrix[:3, 3]

    def _lens_shift(self, plane: Tensor) -> Tensor:
        k1, k2, p1, p2, k3 = self.distortion
        x, y = plane.unbind(1)
        r2 = x * x + y * y
        radial = r2 * (k1 + r2 * (k2 + r2 * k3))
        shift_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
        return torch.stack([shift_x, y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)], 1)
