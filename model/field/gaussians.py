"""3D Gaussians, and the renderer that blends any values they carry into a picture."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from deixis.model.field.camera import Camera

RENDER_SIDE = 320  # fields are drawn at this many pixels on their longer side, then enlarged
MIN_ALPHA = 0.04
MIN_COVER = 0.25  # a pixel with this much is drawn at full strength
BLUR = 0.3  # square pixels, added so that no Gaussian falls between pixel centres
_MARGIN = 48  # pixels; a Gaussian whose centre lies further outside the picture is not drawn
_MIN_WEIGHT = 1e-4
_ENTRIES_AT_ONCE = 2**19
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
        near_view = (depths > _NEAR) & ((centres > -_MARGIN) & (centres < size + _MARGIN)).all(1)
        shown = near_view.nonzero()[:, 0]
        if not len(shown):
            return cls(camera, shown, shown, torch.zeros(0))
        shown = shown[depths[shown].argsort(stable=True)]
        centres, opacities, covariances = centres[shown], scene.opacities[shown], scene[shown].footprints(camera)
        xx, xy, _, yy = covariances.flatten(1).unbind(1)
        inverses = torch.stack([yy, -xy, xx]) / (xx * yy - xy * xy)

        # The rectangle in which each Gaussian can reach MIN_ALPHA.
        reach = 2 * (opacities / MIN_ALPHA).log().clamp_min(0)
        radii = (reach[:, None] * covariances.diagonal(dim1=1, dim2=2)).sqrt().clamp_max(max(camera.size) + _MARGIN)
        low = (centres - radii - 0.5).ceil().clamp_min(0).long()
        spans = (torch.minimum((centres + radii + 0.5).floor().long(), size) - low).clamp_min(0)
        counts = spans.prod(1)
        # As rows, since picking from one row is several times faster than indexing a table.
        places, shapes = torch.cat([low.T, spans.T[:1]]), torch.cat([centres.T - 0.5, inverses, opacities[None]])

        # Slabs from front to back bound the memory, and what lies behind a covered pixel is skipped.
        log_clear = torch.zeros(camera.height * camera.width, dtype=torch.float64)
        found: list[tuple[Tensor, Tensor, Tensor]] = []
        slabs = (counts.cumsum(0) // _ENTRIES_AT_ONCE).unique_consecutive(return_counts=True)[1]
        for slab in torch.arange(len(shown)).split(slabs.tolist()):
            owner = slab.repeat_interleave(counts[slab])
            within = torch.arange(len(owner)) - (counts[slab].cumsum(0) - counts[slab]).repeat_interleave(counts[slab])
            left, top, width = _pick(owner, *places)
            down = within // width
            columns, rows = left + within - down * width, top + down
            pixels = rows * camera.width + columns
            if found:
                uncovered = (log_clear > math.log(_MIN_WEIGHT)).index_select(0, pixels).nonzero()[:, 0]
                owner, columns, rows, pixels = _pick(uncovered, owner, columns, rows, pixels)

            x, y, a, b, c, opacity = _pick(owner, *shapes)
            dx, dy = columns - x, rows - y
            alphas = (opacity * torch.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy)).clamp_max(0.99)
            kept = (alphas >= MIN_ALPHA).nonzero()[:, 0]

            # A stable sort by pixel keeps each pixel's entries front to back.
            pixels, order = pixels.index_select(0, kept).sort(stable=True)
            owner, alphas = _pick(kept.index_select(0, order), owner, alphas)
            weights = _composite(pixels, alphas, log_clear)
            pixels, owner, weights = _pick((weights > _MIN_WEIGHT).nonzero()[:, 0], pixels, owner, weights)
            found.append((pixels, shown.index_select(0, owner), weights))
        return cls(camera, *(torch.cat(parts) for parts in zip(*found, strict=True)))

    def cover(self) -> Tensor:
        """[height, width] from 0 to 1: how opaque the Gaussians are together."""
        total = torch.zeros(self.camera.height * self.camera.width).index_add(0, self.pixels, self.weights)
        return total.view(self.camera.height, self.camera.width)

    def surface(self, depths: Tensor) -> Tensor:
        """[pixels]: of `depths` [entries], the one at which half of the pixel's cover is reached; 0 if it has none."""
        order = self.pixels.argsort(stable=True)
        weights = self.weights.double()
        cover = weights.new_zeros(self.camera.height * self.camera.width).index_add(0, self.pixels, weights)
        halfway = torch.searchsorted(weights[order].cumsum(0), cover.cumsum(0) - cover / 2)
        return torch.where(cover > 0, F.pad(depths[order], (0, 1))[halfway], 0)

    def draw(self, values: Tensor) -> Tensor:
        """Blend `values` [Gaussians, c] into [height, width, c]. Thinly covered pixels are brought to full strength."""
        with_cover = F.pad(values.index_select(0, self.gaussians), (0, 1), value=1) * self.weights[:, None]
        total = torch.zeros(self.camera.height * self.camera.width, with_cover.shape[1]).index_add(
            0, self.pixels, with_cover
        )
        return (total[:, :-1] / total[:, -1:].clamp_min(MIN_COVER)).view(self.camera.height, self.camera.width, -1)


def _pick(index: Tensor, *rows: Tensor) -> list[Tensor]:
    return [row.index_select(0, index) for row in rows]


def _composite(pixels: Tensor, alphas: Tensor, log_clear: Tensor) -> Tensor:
    """The weights of entries sorted by pixel. `log_clear` [pixels] is the light that is left, and is updated."""
    passed = torch.log1p(-alphas.double())
    in_front = passed.cumsum(0) - passed
    runs = torch.unique_consecutive(pixels, return_counts=True)[1]
    light = in_front - in_front[runs.cumsum(0) - runs].repeat_interleave(runs) + log_clear.index_select(0, pixels)
    log_clear.index_add_(0, pixels, passed)
    return alphas * light.exp().float()
