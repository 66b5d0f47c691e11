"""Choosing the few views that show a scene best."""

import torch
from torch import Tensor

from deixis.model.field.camera import Camera
from deixis.model.field.view import View, spread_views

_CANDIDATES, _POINTS = 256, 20_000
_DEPTH_SIDE, _HIDDEN = 48, 1.15  # a point this many times further off than the nearest in its cell is hidden
_MIN_VIEWS, _MIN_GAIN = 4, 0.01


def choose_key_views(views: list[View], means: Tensor, most: int) -> list[View]:
    """Each next view adds the most detail to the surfaces at `means` [n, 3]. It stops when that is little."""
    views, points = spread_views(views, max(_CANDIDATES, most)), means[:: max(1, len(means) // _POINTS)]
    detail = torch.stack([_detail(view.camera, points) for view in views])
    best, chosen = torch.zeros(len(points)), list[int]()
    while len(chosen) < min(most, len(views)):
        gains = (detail - best).clamp_min(0).sum(1)
        gains[chosen] = -1
        if len(chosen) >= _MIN_VIEWS and gains.max() < _MIN_GAIN * best.sum():
            break
        chosen.append(int(gains.argmax()))
        best = best.maximum(detail[chosen[-1]])
    return [views[index] for index in chosen]


def _detail(camera: Camera, points: Tensor) -> Tensor:
    """[points]: pixels to a unit of length; less near the border, which cuts things off, and 0 where hidden."""
    small, seen = camera.reduced(_DEPTH_SIDE), camera.sees(points)
    pixels, depths = camera.project(points[seen])
    places = pixels / torch.tensor(camera.size)
    columns, rows = (places * torch.tensor(small.size)).long().T
    cells = rows.clamp_max(small.height - 1) * small.width + columns.clamp_max(small.width - 1)
    nearest = torch.full([small.height * small.width], torch.inf).scatter_reduce(0, cells, depths, "amin")
    central = (10 * torch.minimum(places, 1 - places).amin(1)).clamp_max(1)
    values = (depths < _HIDDEN * nearest[cells]) * central * camera.fx / depths
    return torch.zeros(len(points)).masked_scatter(seen, values)
