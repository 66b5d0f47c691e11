"""Carrying 2D masks onto Gaussians, and joining those that show the same thing into 3D regions."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from deixis.model.field.fusion import DEPTH_TOLERANCE
from deixis.model.field.gaussians import RENDER_SIDE, Blend, Gaussians
from deixis.model.field.refinement import Supervision, refine
from deixis.model.field.view import View

WEIGHTS_PER_GAUSSIAN = 4
_SAME_THING_IOU = 0.5
_MIN_GAUSSIANS = 8


@dataclass(frozen=True)
class Sighting:
    """One mask of one view."""

    view: int
    mask: int  # its place among the view's masks
    area: float  # as a share of the image
    pixels: np.ndarray  # packed bits, at the size that views are drawn
    gaussians: np.ndarray  # those that it covers
    weights: np.ndarray  # how much of each one's blend weight in this view falls inside it


class RegionLifter:
    def __init__(self, scene: Gaussians) -> None:
        self.scene = scene
        self.regions: list[list[Sighting]] = []
        self._views: list[View] = []
        self._visible: list[np.ndarray] = []  # by view, [Gaussians]: the total blend weight

    def add_view(self, view: View, masks: Tensor) -> None:
        """`masks` are logits [masks, h, w]. Each joins the region that it overlaps most in 3D, or starts one."""
        blend = self._blend(view)
        number = len(self._visible)
        visible = np.asarray(blend.sum(1)).ravel()
        self._views.append(view)
        self._visible.append(visible)
        earlier = [self._shares(region) for region in self.regions]
        camera = view.camera.reduced(RENDER_SIDE)
        for place, logits in enumerate(masks):
            inside = F.interpolate(logits[None, None], camera.size[::-1], mode="bilinear").flatten() > 0
            weights = blend @ inside.float().numpy()
            covered = np.flatnonzero(weights)
            if (weights > 0.5 * visible).sum() < _MIN_GAUSSIANS:
                continue
            area = float((logits > 0).float().mean())
            sighting = Sighting(number, place, area, np.packbits(inside.numpy()), covered, weights[covered])
            overlaps = [
                self._overlap(sighting, region, *shares) for region, shares in zip(self.regions, earlier, strict=False)
            ]
            if max(overlaps, default=0) >= _SAME_THING_IOU:
                self.regions[int(np.argmax(overlaps))].append(sighting)
            else:
                self.regions.append([sighting])

    def weights(self, refine_steps: int) -> tuple[Tensor, Tensor]:
        """For each Gaussian its few strongest regions, and how far it belongs to each: both [Gaussians, few]."""
        regions = torch.zeros(len(self.scene), WEIGHTS_PER_GAUSSIAN, dtype=torch.int32)
        weights = torch.zeros(regions.shape)
        for number, region in enumerate(self.regions):
            members, shares = (torch.from_numpy(array) for array in self._shares(region))
            weakest, slot = weights[members].min(1)
            wins = shares > weakest
            regions[members[wins], slot[wins]] = number
            weights[members[wins], slot[wins]] = shares[wins]
        if refine_steps:
            sighted = sorted({one.view for region in self.regions for one in region})
            weights = refine(weights, [self._supervision(view, regions, weights) for view in sighted], refine_steps)
        return regions, weights

    def _supervision(self, view: int, members: Tensor, weights: Tensor) -> Supervision:
        blend = self._blend(self._views[view], gated=False)
        here = {number: one for number, region in enumerate(self.regions) for one in region if one.view == view}
        masks = np.stack([np.unpackbits(one.pixels, count=blend.shape[1]) for one in here.values()])
        return Supervision.of(blend, list(here), masks, members, weights)

    def _blend(self, view: View, gated: bool = True) -> sparse.csr_array:
        """[Gaussians, pixels]. If `gated`, without those off the measured surface, or else off the drawn one."""
        camera = view.camera.reduced(RENDER_SIDE)
        blend = Blend.of(self.scene, camera)
        kept = torch.ones(len(blend.pixels), dtype=torch.bool)
        if gated:
            own = camera.to_camera(self.scene.means)[blend.gaussians, 2]
            surface = (view.depth(camera.size).flatten() if view.depth_path else blend.surface(own))[blend.pixels]
            kept = (surface == 0) | ((surface / own - 1).abs() <= 2 * DEPTH_TOLERANCE)
        entries = blend.weights[kept].numpy(), (blend.gaussians[kept].numpy(), blend.pixels[kept].numpy())
        return sparse.csr_array(entries, shape=(len(self.scene), camera.width * camera.height))

    def _shares(self, region: list[Sighting]) -> tuple[np.ndarray, np.ndarray]:
        """Lifting in closed form: each Gaussian's blend weight inside the masks, over its total in their views."""
        inside = np.zeros(len(self.scene), np.float32)
        for sighting in region:
            inside[sighting.gaussians] += sighting.weights
        members = np.flatnonzero(inside)
        return members, inside[members] / sum(self._visible[sighting.view][members] for sighting in region)

    def _overlap(self, new: Sighting, region: list[Sighting], members: np.ndarray, shares: np.ndarray) -> float:
        """IoU over the Gaussians that both could see, weighted by how well the new view sees them."""
        if region[-1].view == new.view:
            return 0
        _, in_new, in_region = np.intersect1d(new.gaussians, members, assume_unique=True, return_indices=True)
        both = new.weights[in_new] @ shares[in_region]
        seen_before = sum(self._visible[sighting.view][new.gaussians] for sighting in region) > 0
        either = new.weights @ seen_before + self._visible[new.view][members] @ shares - both
        # A sliver in common says nothing about the rest.
        return float(both / max(either, 0.25 * new.weights.sum()))
