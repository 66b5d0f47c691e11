"""Sparse points for a scene that has poses and nothing else."""

from functools import lru_cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.field.camera import Camera
from deixis.model.field.view import View, spread_views

_VIEWS, _SIDE, _FEATURES = 32, 640, 1000
_PARTNERS = (0, 2, 8)  # places among the nearest views; a video's next frame is too near
_DISTINCT = 0.75  # a match's distance, over that of the second best
_MAX_PIXELS_OFF, _MIN_DEGREES = 2, 1.5


def triangulate(views: list[View]) -> Tensor:
    """[n, 3] in the world frame, from SIFT features that nearby views share."""
    poses, found = np.stack([view.camera.pose for view in views]), [torch.zeros(0, 3)]
    features = lru_cache(_VIEWS)(_features)
    for view in spread_views(views, _VIEWS):
        pose = view.camera.pose
        distances = np.linalg.norm(poses[:, :3, 3] - pose[:3, 3], axis=1)
        alike = [at for at in distances.argsort() if distances[at] > 0 and poses[at, :3, 2] @ pose[:3, 2] > 0.7]
        found += [_shared_points(*features(view), *features(views[alike[at]])) for at in _PARTNERS if at < len(alike)]
    return torch.cat(found)


def _features(view: View) -> tuple[Camera, np.ndarray, np.ndarray]:
    camera, colours = view.undistorted(_SIDE)
    keypoints, descriptors = cv2.SIFT.create(_FEATURES).detectAndCompute(colours, None)
    return camera, np.array([one.pt for one in keypoints]) + 0.5, np.asarray(descriptors)


def _shared_points(
    first: Camera, spots: np.ndarray, looks: np.ndarray, second: Camera, its_spots: np.ndarray, its_looks: np.ndarray
) -> Tensor:
    pairs = cv2.BFMatcher().knnMatch(looks, its_looks, 2) if min(len(spots), len(its_spots)) > 1 else []
    matches = [best for best, other in pairs if best.distance < _DISTINCT * other.distance]
    if not matches:
        return torch.zeros(0, 3)
    pixels = spots[[one.queryIdx for one in matches]], its_spots[[one.trainIdx for one in matches]]
    matrices = [camera.intrinsics @ camera.world_to_camera[:3] for camera in (first, second)]
    homogeneous = torch.from_numpy(cv2.triangulatePoints(matrices[0], matrices[1], pixels[0].T, pixels[1].T)).T
    points = homogeneous[:, :3] / homogeneous[:, 3:]
    rays = [F.normalize(points - torch.from_numpy(camera.pose[:3, 3]), dim=1) for camera in (first, second)]
    sound = (rays[0] * rays[1]).sum(1) < np.cos(np.radians(_MIN_DEGREES))
    for camera, seen in zip((first, second), pixels, strict=True):
        drawn, depths = camera.project(points)
        sound &= (depths > 0) & ((drawn - torch.from_numpy(seen)).norm(dim=1) < _MAX_PIXELS_OFF)
    return points[sound].float()
