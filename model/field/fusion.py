"""Gaussians straight from depth maps: one for each occupied voxel."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.gaussians import RENDER_SIDE, Gaussians
from deixis.model.field.view import View, spread_views

_MAX_VIEWS = 48
_VOXEL_PIXELS = 1.5  # a voxel's side at the scene's median depth, in rendered pixels
DEPTH_TOLERANCE = 0.04  # two depths are one surface if they differ by less than this share


def fuse_depth(views: list[View]) -> Gaussians:
    views = spread_views([view for view in views if view.depth_path], _MAX_VIEWS)
    cameras = [view.camera.reduced(RENDER_SIDE) for view in views]
    depths = [view.depth(camera.size) for view, camera in zip(views, cameras, strict=True)]
    pixel_sizes = torch.cat([depth[depth > 0] / camera.fx for depth, camera in zip(depths, cameras, strict=True)])
    if not len(pixel_sizes):
        raise DeixisError(f"{views[0].depth_path}: neither it nor the other depth maps hold a reading")
    voxel = _VOXEL_PIXELS * pixel_sizes.median()

    points, colours = [], []
    for view, camera, depth in zip(views, cameras, depths, strict=True):
        measured = depth > 0
        points.append(camera.unproject(measured.nonzero().flip(1) + 0.5, depth[measured]))
        colours.append(torch.from_numpy(np.array(view.image().resize(camera.size)))[measured] / 255)
    means = torch.cat(points)
    merged = _voxel_means(means, torch.cat([means, torch.cat(colours), pixel_sizes[:, None]], 1), voxel)
    means = merged[:, :3]

    # What more views see through than see is noise, or moved: a hand, or the camera's own mount.
    votes = torch.zeros(len(means))
    for camera, depth in zip(cameras, depths, strict=True):
        pixels, own = camera.project(means)
        inside = (own > 0) & ((pixels >= 0) & (pixels < torch.tensor(camera.size))).all(1)
        columns, rows = pixels[inside].long().unbind(1)
        nearest = ndimage.distance_transform_edt(depth == 0, return_distances=False, return_indices=True)
        beyond = torch.from_numpy(depth.numpy()[tuple(nearest)])[rows, columns] / own[inside] - 1
        # Where there is no reading, the nearest one can still rule out a point at under half its distance.
        read = depth[rows, columns] > 0
        votes[inside] += (read & (beyond.abs() <= DEPTH_TOLERANCE)).float() - (
            beyond > torch.where(read, DEPTH_TOLERANCE, 1)
        ).float()
    merged = merged[votes >= 0]

    scales = 0.5 * merged[:, 6:].clamp_min(voxel).repeat(1, 3)
    upright = torch.tensor([1.0, 0, 0, 0]).repeat(len(merged), 1)
    return Gaussians(merged[:, :3], scales, upright, torch.full([len(merged)], 0.9), merged[:, 3:6])


def _voxel_means(points: Tensor, values: Tensor, voxel: Tensor) -> Tensor:
    cells = ((points - points.amin(0)) / voxel).long().numpy()
    _, owner, counts = torch.from_numpy(np.ravel_multi_index(cells.T, cells.max(0) + 1)).unique(
        return_inverse=True, return_counts=True
    )
    return values.new_zeros(len(counts), values.shape[1]).index_add(0, owner, values) / counts[:, None]
