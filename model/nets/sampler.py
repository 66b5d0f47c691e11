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
    starts = torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
    return values.flatten(0, 1).index_select(0, (indices.flatten(1) + starts).flatten()).view(*indices.shape, -1)


class SamplerBlock(nn.Module):
    """Each centre fuses itself with its offset to each neighbour, and keeps the maximum over neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offset = nn.Linear(width + 2, width + 2, bias=False)
        # The two halves of one linear map over [offset, centre].
        self.fuse_offset = nn.Linear(width + 2, width, bias=False)
        self.fuse_centre = nn.Linear(width + 2, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, points: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        """`points` [regions, n, width + 2] to [regions, centres, width]."""
        # Both maps are linear, so they run once for each point instead of once for each pair.
        mapped = self.fuse_offset(self.offset(points))
        own = self.fuse_centre(_take(points, centres)) - _take(mapped, centres)
        return self.norm((_take(mapped, neighbours) + own[:, :, None]).relu()).max(2).values

    def reference(self, points: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        """The same function as the paper states it: gather first, then map every pair."""
        around = _take(points, neighbours)
        centre = _take(points, centres)[:, :, None].expand_as(around)
        fused = self.fuse_offset(self.offset(around - centre)) + self.fuse_centre(centre)
        return self.norm(fused.relu()).max(2).values


class RegionSampler(nn.Module):
    def __init__(self, dense_width: int, language_width: int, settings: SamplerSettings) -> None:
        super().__init__()
        width = settings.width
        self.narrow = nn.Identity() if width == dense_width else nn.Linear(dense_width, width)
        self.blocks = nn.ModuleList(SamplerBlock(width) for _ in settings.centres)
        self.gather = nn.Linear(settings.centres[-1] * width, width)
        self.project = nn.Linear(width, language_width)

    def forward(self, dense: Tensor, images: Tensor, geometry: Geometry, reference: bool = False) -> Tensor:
        """`dense` [images, grid, grid, channels], and each region's image, to [regions, language width]."""
        xy = geometry.points.to(dense.device)
        maps = self.narrow(dense).permute(0, 3, 1, 2).index_select(0, images)
        features = read_at(maps, xy[:, None])[:, :, 0].transpose(1, 2).to(dense.dtype)
        mean = features.mean(1)
        for block, centres, neighbours in zip(self.blocks, geometry.centres, geometry.neighbours, strict=True):
            centres, neighbours = centres.to(dense.device), neighbours.to(dense.device)
            points = torch.cat([features, xy.to(dense.dtype)], -1)
            assert isinstance(block, SamplerBlock)
            features = (block.reference if reference else block)(points, centres, neighbours)
            xy = _take(xy, centres)
        # The mean says what the region is long before the blocks have learned to; they add its shape. The
        # divisions keep Adam's first steps from swamping both with a constant.
        mixed = mean + self.gather(features.flatten(1)) / features.shape[1]
        return self.project(F.layer_norm(mixed, mixed.shape[1:])) / mixed.shape[1] ** 0.5
