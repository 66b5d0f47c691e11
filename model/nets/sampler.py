"""Ferret's spatial-aware sampler: a region of any shape becomes one token."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis.model.config import SamplerSettings
from deixis.model.frames import read_at


@dataclass(frozen=True)
class Geometry:
    """All that depends on the regions alone, so the data loader can work it out."""

    points: Tensor  # [regions, points, 2], x, y in the unit frame
    centres: list[Tensor]  # for each block, [regions, centres]: indices into that block's input points
    neighbours: list[Tensor]  # for each block, [regions, centres, neighbours]

    @classmethod
    def of(cls, points: np.ndarray, settings: SamplerSettings) -> "Geometry":
        current = start = torch.from_numpy(points)
        centres, neighbours = [], []
        for count in settings.centres:
            centres.append(torch.from_numpy(farthest_points(current.numpy(), count)))
            kept = _take(current, centres[-1])
            distances = torch.cdist(kept, current, compute_mode="donot_use_mm_for_euclid_dist")
            neighbours.append(distances.topk(settings.neighbours, largest=False).indices)
            current = kept
        return cls(start, centres, neighbours)

    def to(self, device: torch.device) -> "Geometry":
        lists = ([one.to(device, non_blocking=True) for one in some] for some in (self.centres, self.neighbours))
        return Geometry(self.points.to(device, non_blocking=True), *lists)


def farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Indices [sets, count] into `points` [sets, n, d], each the farthest from those before. The first is 0."""
    axes = np.ascontiguousarray(points.transpose(2, 0, 1))
    sets = np.arange(len(points))
    chosen = np.zeros((len(points), count), dtype=np.int64)
    nearest = np.full(points.shape[:2], np.inf, dtype=points.dtype)
    for step in range(1, count):
        offsets = axes - axes[:, sets, chosen[:, step - 1], None]
        np.minimum(nearest, np.square(offsets).sum(0), out=nearest)
        chosen[:, step] = nearest.argmax(1)
    return chosen


def _take(values: Tensor, indices: Tensor) -> Tensor:
    """`values` [regions, n, c] at `indices` [regions, ...], as [regions, ..., c]."""
    return values.flatten(0, 1).index_select(0, _joined(indices, values.shape[1]).flatten()).view(*indices.shape, -1)


def _joined(indices: Tensor, each: int) -> Tensor:
    """Indices [regions, ...] among `each` region's points, as indices among all regions' points."""
    starts = torch.arange(0, len(indices) * each, each, device=indices.device)
    return indices + starts.view(-1, *[1] * (indices.ndim - 1))


def _read_points(dense: Tensor, images: Tensor, xy: Tensor) -> Tensor:
    """What `read_at` gives, as [regions, points, c], without a copy of the maps for each region."""
    grid = dense.shape[1]
    cells = (xy * grid - 0.5).clamp(0, grid - 1)
    low = cells.floor().clamp_max(grid - 2)
    across, down = torch.stack([1 - cells + low, cells - low], -1).unbind(2)
    corner = (images[:, None] * grid + low[..., 1].long()) * grid + low[..., 0].long()
    corners = torch.stack([corner, corner + 1, corner + grid, corner + grid + 1], -1).view(-1, 4)
    weights = (down[..., None] * across[..., None, :]).view(-1, 4).to(dense.dtype)
    return F.embedding_bag(corners, dense.flatten(0, 2), mode="sum", per_sample_weights=weights).view(*xy.shape[:2], -1)


def _map(features: Tensor, xy: Tensor, weight: Tensor) -> Tensor:
    # Apart, since two more columns would take the product off the fast, aligned kernels.
    by_place = F.linear(xy.flatten(0, 1), weight[:, -2:])
    return by_place.addmm_(features.flatten(0, 1), weight[:, :-2].contiguous().T).view_as(features)


class _Matrix(nn.Linear):
    """Called, it gives a copy of its weight and bias: ZeRO-3 holds a module's weights only while that module runs."""

    def forward(self) -> list[Tensor]:  # type: ignore[override]
        return [parameter.clone() for parameter in self.parameters()]


class _NeighbourPool(nn.LayerNorm):
    def forward(self, mapped: Tensor, own: Tensor, neighbours: Tensor) -> Tensor:  # type: ignore[override]
        """The maximum over each centre's `neighbours` of the normalised `relu(mapped + own)`."""
        if own.is_cuda and own.requires_grad:
            from deixis.model.nets.neighbour_pool import pool_neighbours

            pairs = _joined(neighbours, mapped.shape[1]).flatten(0, 1)
            return pool_neighbours(mapped.flatten(0, 1), own.flatten(0, 1), pairs, self).view_as(own)
        # On a CPU, one region's pairs at a time stay in the processor's cache.
        pieces = (tensor.split(len(own) if own.is_cuda else 1) for tensor in (mapped, own, neighbours))
        return torch.cat([self._pool(*piece) for piece in zip(*pieces, strict=True)])

    def _pool(self, mapped: Tensor, own: Tensor, neighbours: Tensor) -> Tensor:
        normed = super().forward((_take(mapped, neighbours) + own[:, :, None]).relu_())
        return F.max_pool2d(normed.permute(0, 3, 1, 2), (1, neighbours.shape[2]))[..., 0].transpose(1, 2)


class SamplerBlock(nn.Module):
    """Each centre fuses itself with its offset to each neighbour, and keeps the maximum over neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offset = _Matrix(width + 2, width + 2, bias=False)
        # The two halves of one linear map over [offset, centre].
        self.fuse_offset = _Matrix(width + 2, width, bias=False)
        self.fuse_centre = _Matrix(width + 2, width)
        self.norm = _NeighbourPool(width)

    def forward(self, features: Tensor, xy: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        """`features` [regions, n, width] at `xy` [regions, n, 2] to [regions, centres, width]."""
        # Both maps are linear, so they become one, which runs once for each point instead of once for each pair.
        offset, (centre, bias) = self.fuse_offset()[0] @ self.offset()[0], self.fuse_centre()
        own = _map(_take(features, centres), _take(xy, centres), centre - offset) + bias
        return self.norm(_map(features, xy, offset), own, neighbours)

    def reference(self, features: Tensor, xy: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        """The same function as the paper states it: gather first, then map every pair."""
        points = torch.cat([features, xy], -1)
        around = _take(points, neighbours)
        centre = _take(points, centres)[:, :, None].expand_as(around)
        offsets = F.linear(around - centre, *self.offset())
        fused = F.linear(offsets, *self.fuse_offset()) + F.linear(centre, *self.fuse_centre())
        return nn.LayerNorm.forward(self.norm, fused.relu()).max(2).values


class RegionSampler(nn.Module):
    def __init__(self, dense_width: int, language_width: int, settings: SamplerSettings) -> None:
        super().__init__()
        width = settings.width
        self.narrow = nn.Identity() if width == dense_width else nn.Linear(dense_width, width)
        self.blocks = nn.ModuleList([] if settings.pooling else (SamplerBlock(width) for _ in settings.centres))
        self.gather = nn.Linear(settings.centres[-1] * width, width) if self.blocks else None
        self.project = nn.Linear(width, language_width)

    def forward(self, dense: Tensor, images: Tensor, geometry: Geometry, reference: bool = False) -> Tensor:
        """`dense` [images, grid, grid, channels], and each region's image, to [regions, language width]."""
        geometry, images = geometry.to(dense.device), images.to(dense.device, non_blocking=True)
        maps, xy = self.narrow(dense), geometry.points
        if reference:
            features = read_at(maps.permute(0, 3, 1, 2)[images], xy[:, None])[:, :, 0].transpose(1, 2).to(dense.dtype)
        else:
            features = _read_points(maps, images, xy)
        mean, xy = features.mean(1), xy.to(dense.dtype)
        for block, centres, neighbours in zip(self.blocks, geometry.centres, geometry.neighbours, strict=False):
            assert isinstance(block, SamplerBlock)
            features = (block.reference if reference else block)(features, xy, centres, neighbours)
            xy = _take(xy, centres)
        # The mean says what the region is long before the blocks have learned to; they add its shape. The
        # divisions keep Adam's first steps from swamping both with a constant.
        mixed = mean + self.gather(features.flatten(1)) / features.shape[1] if self.gather else mean
        return self.project(F.layer_norm(mixed, mixed.shape[1:])) / mixed.shape[1] ** 0.5
