"""Fitting Gaussians to posed photographs with gsplat, which needs CUDA."""

from functools import lru_cache
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.gaussians import MIN_ALPHA, Gaussians
from deixis.model.field.view import View
from deixis.model.progress import progress_bar

_SIDE, _HELD_PHOTOGRAPHS = 960, 300
# Those of 3DGS. The means' is a share of the scene's radius, and falls a hundredfold.
_RATES = {"means": 1.6e-4, "scales": 5e-3, "quats": 1e-3, "opacities": 5e-2, "colours": 1e-2}
_FIRST_OPACITY = 0.1
_STRUCTURE_SHARE = 0.2


def gsplat_works() -> bool:
    """gsplat disables itself when it can neither find its kernels nor compile them."""
    if not (torch.cuda.is_available() and find_spec("gsplat")):
        return False
    from gsplat.cuda._backend import _C

    return _C is not None


def fit_gaussians(views: list[View], points: Tensor, steps: int, device: torch.device) -> Gaussians:
    """Starts with one Gaussian at each of `points` [n, 3]. Each step draws one view."""
    import gsplat

    if len(points) < 4:
        raise DeixisError("Gaussians cannot be fitted, as the views share almost no points; check the poses")
    places = np.stack([view.camera.pose[:3, 3] for view in views])
    radius = 1.1 * float(np.linalg.norm(places - places.mean(0), axis=1).max())
    values = torch.nn.ParameterDict(_first_values(points)).to(device)
    optimizers = {
        name: torch.optim.Adam([values[name]], rate * (radius if name == "means" else 1), eps=1e-15)
        for name, rate in _RATES.items()
    }
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizers["means"], 0.01 ** (1 / steps))
    growth = gsplat.DefaultStrategy(refine_start_iter=min(500, steps // 10), refine_stop_iter=steps // 2)
    growth.check_sanity(values, optimizers)
    state = growth.initialize_state(scene_scale=radius)

    photograph = lru_cache(_HELD_PHOTOGRAPHS)(lambda index: views[index].undistorted(_SIDE))
    random = np.random.default_rng(0)
    order = random.integers(len(views), size=steps).tolist()
    for step, index in enumerate(progress_bar(order, "field geometry", unit="step")):
        camera, colours = photograph(index)
        now = _activated(values)
        drawn, cover, info = gsplat.rasterization(
            means=now.means,
            quats=now.rotations,
            scales=now.scales,
            opacities=now.opacities,
            colors=now.colours,
            viewmats=now.means.new_tensor(camera.world_to_camera)[None],
            Ks=now.means.new_tensor(camera.intrinsics)[None],
            width=camera.width,
            height=camera.height,
            packed=False,
        )
        growth.step_pre_backward(values, optimizers, state, step, info)
        # Over a background that changes, only opaque surfaces are right.
        background = torch.tensor(random.random(3), dtype=torch.float32, device=device)
        _difference(drawn[0] + (1 - cover[0]) * background, torch.from_numpy(colours).to(device) / 255).backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        decay.step()
        growth.step_post_backward(values, optimizers, state, step, info, packed=False)

    fitted = Gaussians(*(one.detach().cpu() for one in vars(_activated(values)).values()))
    return fitted[fitted.opacities >= MIN_ALPHA]


def _first_values(points: Tensor) -> dict[str, Tensor]:
    spacing = torch.from_numpy(KDTree(points.numpy()).query(points.numpy(), 4)[0][:, 1:].mean(1)).float()
    return {
        "means": points.clone(),
        "scales": spacing.clamp_min(1e-7).log()[:, None].repeat(1, 3),
        "quats": torch.tensor([1.0, 0, 0, 0]).repeat(len(points), 1),
        "opacities": torch.full([len(points)], _FIRST_OPACITY).logit(),
        "colours": torch.zeros(len(points), 3),
    }


def _activated(values: torch.nn.ParameterDict) -> Gaussians:
    turns, opacities = F.normalize(values["quats"], dim=1), values["opacities"].sigmoid()
    return Gaussians(values["means"], values["scales"].exp(), turns, opacities, values["colours"].sigmoid())


def _difference(drawn: Tensor, wanted: Tensor) -> Tensor:
    """L1 and structural dissimilarity of two [height, width, 3] pictures."""
    x, y = drawn.permute(2, 0, 1), wanted.permute(2, 0, 1)
    mean_x, mean_y, xx, yy, xy = F.avg_pool2d(torch.stack([x, y, x * x, y * y, x * y]), 7, stride=1)
    cross, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    similarity = (
        (2 * cross + 0.01**2) / (squares + 0.01**2) * (2 * (xy - cross) + 0.03**2) / (xx + yy - squares + 0.03**2)
    )
    return (1 - _STRUCTURE_SHARE) * (x - y).abs().mean() + _STRUCTURE_SHARE * (1 - similarity.mean())
