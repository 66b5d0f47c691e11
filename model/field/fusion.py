"""Gaussians straight from depth maps: one for each occupied voxel."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.camera import Camera
from deixis.model.field.gaussians import RENDER_SIDE, Gaussians
from deixis.model.field.view import DepthMap, View, spread_views

_MAX_VIEWS = 48
_VOXEL_PIXELS = 1.5  # a voxel's side at the scene's median depth, in rendered pixels
_STEREO_PIXELS = 3.5  # how far two estimates of a surface may lie apart, in pixels' widths at the median depth
_CLEAR_SHARE, _CLEAR_PIXELS, _CLEAR_VOTES = 0.25, 7, 4  # seeing this far past a point, all around it, counts more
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
    merged = _merge(values, voxel)
    # Noise and errors of pose make a surface many voxels thick, and each view would then draw other Gaussians.
    stereo_pixel = pixel if estimated else None
    for _ in range(2):
        merged[:, :3] += _pull_to_surfaces(merged[:, :3], maps, stereo_pixel)
        merged = _merge(merged, voxel)
    merged = merged[_votes(merged[:, :3], maps, stereo_pixel) >= (2 if estimated else 0)]
    if not len(merged):
        raise DeixisError("the views agree on the depth of nothing; check the poses")

    scales = 0.5 * merged[:, 6:].clamp_min(voxel).repeat(1, 3)
    upright = torch.tensor([1.0, 0, 0, 0]).repeat(len(merged), 1)
    return Gaussians(merged[:, :3], scales, upright, torch.full([len(merged)], 0.9), merged[:, 3:6])


def _pull_to_surfaces(points: Tensor, maps: list[DepthMap], stereo_pixel: Tensor | None) -> Tensor:
    """[n, 3]: the mean step along each view's ray to the surface that it measured there. Near views count more."""
    steps, weights = torch.zeros_like(points), torch.full([len(points), 1], 1e-12)
    for one in maps:
        inside, places, own = _in_view(points, one.camera)
        beyond = one.depth[places] / own - 1
        weight = ((beyond.abs() <= _tolerance(own, one.camera, stereo_pixel)) / own**2)[:, None]
        steps[inside] += weight * beyond[:, None] * (points[inside] - points.new_tensor(one.camera.pose[:3, 3]))
        weights[inside] += weight
    return steps / weights


def _votes(points: Tensor, maps: list[DepthMap], stereo_pixel: Tensor | None) -> Tensor:
    """[n]: views that see a point, less those that see through it. Few mean noise, a hand, or the camera's mount."""
    votes = torch.zeros(len(points))
    for camera, depth in ((one.camera, one.depth) for one in maps):
        inside, places, own = _in_view(points, camera)
        nearest = ndimage.distance_transform_edt(depth == 0, return_distances=False, return_indices=True)
        filled = depth.numpy()[tuple(nearest)]
        beyond, read = torch.from_numpy(filled)[places] / own - 1, depth[places] > 0
        clear = torch.from_numpy(ndimage.minimum_filter(filled, _CLEAR_PIXELS))[places] / own - 1 > _CLEAR_SHARE
        allowed = _tolerance(own, camera, stereo_pixel)
        # Where there is no reading, the nearest one can still rule out a point at under half its distance.
        seen, seen_through = read & (beyond.abs() <= allowed), beyond > torch.where(read, allowed, 1)
        votes[inside] += seen.float() - seen_through * torch.where(clear & (stereo_pixel is None), _CLEAR_VOTES, 1)
    return votes


def _tolerance(depths: Tensor, camera: Camera, stereo_pixel: Tensor | None) -> Tensor:
    """As a share of each depth. Stereo's error grows with the depth; `stereo_pixel` is a pixel's median size."""
    if stereo_pixel is None:
        return torch.tensor(DEPTH_TOLERANCE)
    return (_STEREO_PIXELS / camera.fx * (depths / camera.fx / stereo_pixel).clamp_min(1)).clamp_max(DEPTH_TOLERANCE)


def _in_view(points: Tensor, camera: Camera) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """The indices of the points that fall in the picture, their rows and columns, and their depths."""
    pixels, depths = camera.project(points)
    inside = ((depths > 0) & ((pixels >= 0) & (pixels < torch.tensor(camera.size))).all(1)).nonzero()[:, 0]
    columns, rows = pixels[inside].long().unbind(1)
    return inside, (rows, columns), depths[inside]


def _merge(values: Tensor, voxel: Tensor) -> Tensor:
    """`values` [n, 7] are a place, a colour and a pixel's size. Where a pixel spans several voxels, they double."""
    levels = (values[:, 6] / voxel).log2().floor().clamp_min(0)
    return torch.cat([_voxel_means(values[levels == level], voxel * 2**level) for level in levels.unique()])


def _voxel_means(values: Tensor, voxel: Tensor) -> Tensor:
    """`values` [n, c] begin with x, y and z."""
    points = values[:, :3]
    cells = ((points - points.amin(0)) / voxel).long().numpy()
    _, owner, counts = torch.from_numpy(np.ravel_multi_index(cells.T, cells.max(0) + 1)).unique(
        return_inverse=True, return_counts=True
    )
    return values.new_zeros(len(counts), values.shape[1]).index_add(0, owner, values) / counts[:, None]
