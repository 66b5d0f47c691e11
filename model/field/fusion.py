"""Gaussians straight from depth maps: one for each occupied voxel."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.gaussians import RENDER_SIDE, Gaussians
from deixis.model.field.view import DepthMap, View, spread_views

_MAX_VIEWS = 48
_VOXEL_PIXELS = 1.5  # a voxel's side at the scene's median depth, in rendered pixels
_STEREO_PIXELS = 3.5  # how far two estimates of a surface may lie apart, in pixels' widths at the median depth
DEPTH_TOLERANCE = 0.04  # two depths are one surface if they differ by less than this share


def fuse_depth(views: list[View]) -> Gaussians:
    """From the depth that was measured."""
    views = spread_views([view for view in views if view.depth_path], _MAX_VIEWS)
    maps = [view.depth_map(RENDER_SIDE) for view in views]
    if not any(one.depth.any() for one in maps):
        raise DeixisError(f"{views[0].depth_path}: neither it nor the other depth maps hold a reading")
    return fuse(maps, estimated=False)


def fuse(maps: list[DepthMap], estimated: bool) -> Gaussians:
    """Depth that was `estimated` by stereo needs another view's word for it, and is held to a finer tolerance."""
    pixel_sizes = torch.cat([one.depth[one.depth > 0] / one.camera.fx for one in maps])
    if not len(pixel_sizes):
        raise DeixisError("no depth was found in any view; check the poses")
    pixel = pixel_sizes.median()
    voxel = _VOXEL_PIXELS * pixel

    points, colours = [], []
    for one in maps:
        known = one.depth > 0
        points.append(one.camera.unproject(known.nonzero().flip(1) + 0.5, one.depth[known]))
        colours.append(one.colours[known] / 255)
    values = torch.cat([torch.cat(points), torch.cat(colours), pixel_sizes[:, None]], 1)
    # Far off, where a pixel spans several voxels, they double in size.
    levels = (pixel_sizes / voxel).log2().floor().clamp_min(0)
    merged = torch.cat([_voxel_means(values[levels == level], voxel * 2**level) for level in levels.unique()])
    means = merged[:, :3]

    # What more views see through than see is noise, or moved: a hand, or the camera's own mount.
    votes = torch.zeros(len(means))
    for camera, depth in ((one.camera, one.depth) for one in maps):
        pixels, own = camera.project(means)
        inside = (own > 0) & ((pixels >= 0) & (pixels < torch.tensor(camera.size))).all(1)
        columns, rows = pixels[inside].long().unbind(1)
        nearest = ndimage.distance_transform_edt(depth == 0, return_distances=False, return_indices=True)
        beyond = torch.from_numpy(depth.numpy()[tuple(nearest)])[rows, columns] / own[inside] - 1
        # Where there is no reading, the nearest one can still rule out a point at under half its distance.
        read = depth[rows, columns] > 0
        allowed = torch.tensor(DEPTH_TOLERANCE)
        if estimated:  # its error, as a share of the depth, grows with the depth
            allowed = allowed.minimum(_STEREO_PIXELS / camera.fx * (own[inside] / camera.fx / pixel).clamp_min(1))
        seen, seen_through = read & (beyond.abs() <= allowed), beyond > torch.where(read, allowed, 1)
        votes[inside] += seen.float() - seen_through.float()
    merged = merged[votes >= (2 if estimated else 0)]
    if not len(merged):
        raise DeixisError("the views agree on the depth of nothing; check the poses")

    scales = 0.5 * merged[:, 6:].clamp_min(voxel).repeat(1, 3)
    upright = torch.tensor([1.0, 0, 0, 0]).repeat(len(merged), 1)
    return Gaussians(merged[:, :3], scales, upright, torch.full([len(merged)], 0.9), merged[:, 3:6])


def _voxel_means(values: Tensor, voxel: Tensor) -> Tensor:
    """`values` [n, c] begin with x, y and z."""
    points = values[:, :3]
    cells = ((points - points.amin(0)) / voxel).long().numpy()
    _, owner, counts = torch.from_numpy(np.ravel_multi_index(cells.T, cells.max(0) + 1)).unique(
        return_inverse=True, return_counts=True
    )
    return values.new_zeros(len(counts), values.shape[1]).index_add(0, owner, values) / counts[:, None]
