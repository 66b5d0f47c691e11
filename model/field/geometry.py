"""A scene's Gaussians, by the best means that it and the machine allow."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.fusion import fuse, fuse_depth
from deixis.model.field.gaussians import RENDER_SIDE, Gaussians
from deixis.model.field.ply import read_gaussians
from deixis.model.field.scene import Scene
from deixis.model.field.settings import FieldSettings
from deixis.model.field.splatting import fit_gaussians, gsplat_works
from deixis.model.field.stereo import Sweep, plan_sweeps
from deixis.model.field.triangulation import triangulate
from deixis.model.field.view import DepthMap
from deixis.model.field.work_folder import Share, WorkFolder, digest
from deixis.model.files import hash_files


class Geometry:
    def __init__(self, scene: Scene, settings: FieldSettings, work: WorkFolder) -> None:
        self.scene, self.settings, self.work = scene, settings, work
        self.method = _choose(scene, settings.geometry)
        self._views = digest([view.fingerprint for view in scene])
        effort: dict[str, Any] = {"stereo": settings.stereo_views, "gsplat": settings.gsplat_steps}
        source = hash_files([scene.splat]) if scene.splat and self.method == "splat" else self._views
        self.key = digest(self.method, effort.get(self.method), source, scene.points.double().sum(0).tolist())

    def make(self, share: Share) -> None:
        if self.method == "stereo" and not self.work.place("geometry", self.key).exists():
            share("field points", [lambda: self._points])
            share("field depth", [partial(self._depth, sweep) for sweep in self._sweeps])
        share("field geometry", [lambda: self.gaussians])

    @cached_property
    def gaussians(self) -> Gaussians:
        return Gaussians(**self.work.tensors("geometry", self.key, lambda: vars(self._compute())))

    def _compute(self) -> Gaussians:
        scene = self.scene
        if scene.splat and self.method == "splat":
            return read_gaussians(scene.splat)
        if self.method == "depth":
            return fuse_depth(scene.views)
        if self.method == "gsplat":
            return fit_gaussians(scene.views, self._points, self.settings.gsplat_steps, torch.device("cuda"))
        cameras = (replace(one.view.camera.reduced(RENDER_SIDE), distortion=(0,) * 5) for one in self._sweeps)
        maps = [DepthMap(camera, **self._depth(one)) for camera, one in zip(cameras, self._sweeps, strict=True)]
        return fuse(maps, estimated=True)

    @cached_property
    def _points(self) -> Tensor:
        if len(self.scene.points):
            return self.scene.points
        return self.work.tensors("points", self._views, lambda: {"points": triangulate(self.scene.views)})["points"]

    @cached_property
    def _sweeps(self) -> list[Sweep]:
        return plan_sweeps(self.scene.views, self._points, self.settings.stereo_views)

    def _depth(self, sweep: Sweep) -> Mapping[str, Tensor]:
        def compute() -> dict[str, Tensor]:
            found = sweep.run()
            return {"depth": found.depth, "colours": found.colours}

        inputs = [view.fingerprint for view in (sweep.view, *sweep.neighbours)], sweep.near, sweep.far
        return self.work.tensors("depth", inputs, compute)


def _choose(scene: Scene, wanted: str) -> str:
    has_depth = any(view.depth_path for view in scene)
    if wanted == "depth" and not has_depth:
        raise DeixisError("geometry=depth needs a frame with a depth_file_path")
    if wanted == "gsplat" and not gsplat_works():
        raise DeixisError('geometry=gsplat needs a CUDA device, the CUDA toolkit and pip install ".[gsplat]"')
    if wanted != "auto":
        return wanted
    return "splat" if scene.splat else "depth" if has_depth else "gsplat" if gsplat_works() else "stereo"
