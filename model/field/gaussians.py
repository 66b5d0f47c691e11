"""3D Gaussians, and the renderer that blends any values they carry into a picture."""

from dataclasses import dataclass

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from deixis.model.field.camera import Camera

RENDER_SIDE = 320  # fields are drawn at this many pixels on their longer side, then enlarged
MIN_ALPHA = 0.04
BLUR = 0.3  # square pixels, added so that no Gaussian falls between pixel centres
_MAX_RADIUS = 24
_NEAR = 1e-2


@dataclass(frozen=True)
class Gaussians:
    means: Tensor  # [n, 3] in the scene's world frame
    scales: Tensor  # [n, 3], standard deviations
    rotations: Tensor  # [n, 4], quaternions as w, x, y, z
    opacities: Tensor  # [n]
    colours: Tensor  # [n, 3] from 0 to 1

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: Tensor) -> "Gaussians":
        return Gaussians(*(values[index] for values in vars(self).values()))

    def axes(self) -> Tensor:
        """[n, 3, 3] in the world frame: each column is one principal axis, as long as its standard deviation."""
        turns = torch.from_numpy(Rotation.from_quat(self.rotations.numpy()[:, [1, 2, 3, 0]]).as_matrix()).float()
        return turns * self.scales[:, None]

    def footprints(self, camera: Camera) -> Tensor:
        """Covariances [n, 2, 2] on the screen, in square pixels."""
        local = camera.to_camera(self.means)
        x, y, z = local.unbind(1)
        zero = torch.zeros_like(z)
        slopes = torch.stack(
            [camera.fx / z, zero, -camera.fx * x / z**2, zero, camera.fy / z, -camera.fy * y / z**2], 1
        )
        axes = slopes.view(-1, 2, 3) @ local.new_tensor(camera.world_to_camera[:3, :3]) @ self.axes()
        return axes @ axes.transpose(1, 2) + BLUR * torch.eye(2)


@dataclass(frozen=True)
class Blend:
    """How much each Gaussian adds to each pixel of one view: a sparse matrix as three [entries] tensors."""

    camera: Camera
    pixels: Tensor  # row * width + column
    gaussians: Tensor
    weights: Tensor

    @classmethod
    def of(cls, scene: Gaussians, camera: Camera) -> "Blend":
        centres, depths = camera.project(scene.means)
        size = torch.tensor(camera.size)
        near_view = (depths > _NEAR) & ((centres > -_MAX_RADIUS) & (centres < size + _MAX_RADIUS)).all(1)
        shown = near_view.nonzero()[:, 0]
        if not len(shown):
            return cls(camera, shown, shown, torch.zeros(0))
        shown = shown[depths[shown].argsort(stable=True)]
        centres, opacities, covariances = centres[shown], scene.opacities[shown], scene[shown].footprints(camera)

        # List every pixel of the rectangle in which a Gaussian can reach MIN_ALPHA.
        reach = 2 * (opacities / MIN_ALPHA).log().clamp_min(0)
        radii = (reach[:, None] * covariances.diagonal(dim1=1, dim2=2)).sqrt().clamp_max(_MAX_RADIUS)
        low = (centres - radii - 0.5).ceil().clamp_min(0).long()
        spans = (torch.minimum((centres + radii + 0.5).floor().long(), size) - low).clamp_min(0)
        counts = spans.prod(1)
        owner = torch.repeat_interleave(counts)
        within = torch.arange(len(owner)) - (counts.cumsum(0) - counts)[owner]
        columns, rows = low[owner, 0] + within % spans[owner, 0], low[owner, 1] + within // spans[owner, 0]

        dx, dy = columns + 0.5 - centres[owner, 0], rows + 0.5 - centres[owner, 1]
        a, b, _, c = covariances.inverse().flatten(1)[owner].unbind(1)
        alphas = (opacities[owner] * torch.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy)).clamp_max(0.99)
        kept = (alphas >= MIN_ALPHA).nonzero()[:, 0]

        # A stable sort by pixel keeps each pixel's entries front to back.
        pixels, order = (rows * camera.width + columns)[kept].sort(stable=True)
        owner, alphas = owner[kept[order]], alphas[kept[order]]
        log_clear = torch.log1p(-alphas.double())
        in_front = log_clear.cumsum(0) - log_clear
        runs = torch.unique_consecutive(pixels, return_counts=True)[1]
        weights = alphas * (in_front - in_front[runs.cumsum(0) - runs].repeat_interleave(runs)).exp().float()
        seen = weights > 1e-4
        return cls(camera, pixels[seen], shown[owner[seen]], weights[seen])

    def draw(self, values: Tensor) -> Tensor:
        """Blend `values` [Gaussians, c] into [height, width, c]. Thinly covered pixels are brought to full strength."""
        with_cover = torch.cat([values, torch.ones(len(values), 1)], 1)[self.gaussians] * self.weights[:, None]
        total = torch.zeros(self.camera.height * self.camera.width, with_cover.shape[1]).index_add(
            0, self.pixels, with_cover
        )
        return (total[:, :-1] / total[:, -1:].clamp_min(0.25)).view(self.camera.height, self.camera.width, -1)
