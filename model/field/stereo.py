"""Depth from posed photographs on a CPU: a plane sweep, smoothed by semi-global matching."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.camera import Camera
from deixis.model.field.gaussians import RENDER_SIDE
from deixis.model.field.view import DepthMap, View, spread_views

_NEIGHBOURS = 4
_BEST_DEGREES, _MIN_DEGREES = 6, 1  # between two views' rays to a point
_GUIDE_POINTS, _MIN_POINTS = 4096, 8
_PLANES = 32, 128
_WINDOW = 5, 5
_SPECKS_A_VIEW = 500
_FLAT = 1e-5  # a variance of grey values that is only noise
_STEP_COST, _JUMP_COST = 0.15, 1.5  # for adjacent pixels one plane apart, and further


@dataclass(frozen=True)
class Sweep:
    """The search for one view's depth."""

    view: View
    neighbours: list[View]
    near: float
    far: float

    def run(self) -> DepthMap:
        camera, colours = self.view.undistorted(RENDER_SIDE)
        others = [view.undistorted(RENDER_SIDE) for view in self.neighbours]
        # About one plane for each pixel that a point moves in a neighbour.
        baseline = np.median([np.linalg.norm(other.pose[:3, 3] - camera.pose[:3, 3]) for other, _ in others])
        planes = int(np.clip(camera.fx * baseline * (1 / self.near - 1 / self.far), *_PLANES))
        inverses = np.linspace(1 / self.far, 1 / self.near, planes)
        # Only the best two neighbours count, since the others may have something in the way.
        best, second = _mismatch(camera, colours, *others[0], inverses), np.float32(1)
        for other in others[1:]:
            costs = _mismatch(camera, colours, *other, inverses)
            best, second = np.minimum(best, costs), np.minimum(second, np.maximum(best, costs))
        level = _cheapest(_smoothed(((best + second) / 2 if len(others) > 2 else best).transpose(1, 2, 0).copy()))
        # Noise comes as small patches whose depth differs from all around them.
        patches = cv2.filterSpeckles((8 * level).astype(np.int16), 0, level.size // _SPECKS_A_VIEW, 8)[0]
        found = (patches > 0) & (level < planes - 1)
        depth = np.where(found, 1 / np.interp(level, np.arange(planes), inverses), 0)
        return DepthMap(camera, torch.from_numpy(depth).float(), torch.from_numpy(colours))


def plan_sweeps(views: list[View], points: Tensor, count: int) -> list[Sweep]:
    """For up to `count` views. The sparse `points` [n, 3] only choose the neighbours and the range of depths."""
    points = points[:: max(1, len(points) // _GUIDE_POINTS)]
    seen = torch.stack([view.camera.sees(points) for view in views])
    places = torch.tensor(np.stack([view.camera.pose[:3, 3] for view in views])).float()
    sweeps = []
    for view in spread_views(views, count):
        own = views.index(view)
        guides = points[seen[own]]
        if len(guides) < _MIN_POINTS:
            continue
        rays = F.normalize(guides - places[own], dim=1)
        merits = torch.zeros(len(views))
        for index, place in enumerate(places):
            degrees = (rays * F.normalize(guides - place, dim=1)).sum(1).clamp(-1, 1).acos().rad2deg()
            useful = seen[index, seen[own]] & (degrees > _MIN_DEGREES) & (degrees < 45)
            merits[index] = (-(degrees[useful] / _BEST_DEGREES).log().square()).exp().sum()
        best = [views[index] for index in merits.argsort(descending=True)[:_NEIGHBOURS].tolist() if merits[index] > 0]
        if best:
            near, far = np.percentile(view.camera.project(guides)[1].numpy(), [1, 99])
            sweeps.append(Sweep(view, best, 0.75 * float(near), 1.5 * float(far)))
    if len(sweeps) < 2:
        raise DeixisError(
            "depth cannot be estimated, as no two views see the same points from different places; check the poses"
        )
    return sweeps


def _mismatch(camera: Camera, colours: np.ndarray, other: Camera, its: np.ndarray, inverses: np.ndarray) -> np.ndarray:
    """[planes, h, w]: one minus the correlation of each pixel's window with the other view's, at each inverse depth."""
    grey, source = (cv2.cvtColor(one, cv2.COLOR_RGB2GRAY).astype(np.float32) / 255 - 0.5 for one in (colours, its))
    mean = cv2.blur(grey, _WINDOW)
    variance = cv2.blur(grey * grey, _WINDOW) - mean * mean + _FLAT
    move, everywhere = other.world_to_camera @ camera.pose, np.ones(source.shape, np.uint8)
    # OpenCV puts the first pixel's centre at 0.
    own, theirs = (one.intrinsics - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]] for one in (camera, other))
    costs = np.empty((len(inverses), *grey.shape), np.float32)
    for index, inverse in enumerate(inverses):
        warp = theirs @ (move[:3, :3] + np.outer(move[:3, 3], [0, 0, inverse])) @ np.linalg.inv(own)
        moved = cv2.warpPerspective(source, warp, camera.size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        inside = cv2.warpPerspective(everywhere, warp, camera.size, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)
        its_mean = cv2.blur(moved, _WINDOW)
        its_variance = cv2.blur(moved * moved, _WINDOW) - its_mean * its_mean + _FLAT
        correlation = (cv2.blur(grey * moved, _WINDOW) - mean * its_mean) / np.sqrt(variance * its_variance)
        costs[index] = 1 - inside * correlation.clip(0, 1)
    return costs


def _smoothed(costs: np.ndarray) -> np.ndarray:
    """[h, w, planes]: the cost of the best path to each pixel and plane, summed over four directions."""
    total = np.zeros_like(costs)
    for lines, sums in ((costs, total), (costs.swapaxes(0, 1), total.swapaxes(0, 1))):
        for step in (1, -1):
            path = np.zeros(lines.shape[1:], np.float32)
            for line, into in zip(lines[::step], sums[::step], strict=True):
                path -= path.min(1, keepdims=True)
                stepped, path = path + _STEP_COST, np.minimum(path, _JUMP_COST)
                np.minimum(path[:, 1:], stepped[:, :-1], out=path[:, 1:])
                np.minimum(path[:, :-1], stepped[:, 1:], out=path[:, :-1])
                path += line
                into += path
    return total


def _cheapest(costs: np.ndarray) -> np.ndarray:
    """[h, w]: the best plane's number, with the fraction that a parabola through it and its neighbours gives."""
    best = costs.argmin(2)
    inner = best.clip(1, costs.shape[2] - 2)
    before, here, after = np.moveaxis(np.take_along_axis(costs, inner[..., None] + [-1, 0, 1], 2), 2, 0)
    return best + (best == inner) * 0.5 * (before - after) / (before - 2 * here + after).clip(1e-6)
