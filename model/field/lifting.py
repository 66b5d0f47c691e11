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

WEIGHTS_PER_GAUSSIAN = 6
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
        self._shares: list[tuple[np.ndarray, np.ndarray]] = []  # by region: its Gaussians, and how far each belongs

    def add_view(self, view: View, masks: Tensor) -> None:
        """`masks` are logits [masks, h, w]. Each joins the region that it overlaps most in 3D, or starts one."""
        blend, size = self._blend(view).tocsc(), view.camera.reduced(RENDER_SIDE).size
        number, visible = len(self._visible), blend.sum(1)
        self._views.append(view)
        self._visible.append(visible)
        earlier = self._table()
        in_view = earlier @ visible
        for place, logits in enumerate(masks):
            inside = (F.interpolate(logits[None, None], size[::-1], mode="bilinear").flatten() > 0).numpy()
            entries = blend[:, inside]
            covered, owners = np.unique(entries.indices, return_inverse=True)
            weights = np.bincount(owners, entries.data).astype(np.float32)
            if (weights > 0.5 * visible[covered]).sum() < _MIN_GAUSSIANS:
                continue
            sighting = Sighting(number, place, float(inside.mean()), np.packbits(inside), covered, weights)
            shared = earlier[:, covered] @ weights
            near = np.flatnonzero(shared > _SAME_THING_IOU * in_view).tolist()  # no other can overlap enough
            overlap, index = max(
                ((self._overlap(sighting, self.regions[at], shared[at], in_view[at]), at) for at in near),
                default=(0, 0),
            )
            if overlap < _SAME_THING_IOU:
                index = len(self.regions)
                self.regions.append([])
                self._shares.append((covered, weights))
            self.regions[index].append(sighting)
            self._shares[index] = self._lift(self.regions[index])

    def weights(self, refine_steps: int) -> tuple[Tensor, Tensor]:
        """For each Gaussian its few strongest regions, and how far it belongs to each: both [Gaussians, few]."""
        regions = torch.zeros(len(self.scene), WEIGHTS_PER_GAUSSIAN, dtype=torch.int32)
        weights = torch.zeros(regions.shape)
        for number, lifted in enumerate(self._shares):
            members, shares = map(torch.from_numpy, lifted)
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

    def _lift(self, region: list[Sighting]) -> tuple[np.ndarray, np.ndarray]:
        """Lifting in closed form: each Gaussian's blend weight inside the masks, over its total in their views."""
        members, owners = np.unique(np.concatenate([one.gaussians for one in region]), return_inverse=True)
        inside = np.bincount(owners, np.concatenate([one.weights for one in region])).astype(np.float32)
        return members, (inside / sum(self._visible[one.view][members] for one in region)).clip(max=1)

    def _table(self) -> sparse.csc_array:
        """[regions, Gaussians] of shares."""
        if not self._shares:
            return sparse.csc_array((0, len(self.scene)), dtype=np.float32)
        members, shares = zip(*self._shares, strict=True)
        rows = np.concatenate(shares), np.concatenate(members), np.cumsum([0, *map(len, members)])
        return sparse.csr_array(rows, shape=(len(members), len(self.scene))).tocsc()

    def _overlap(self, new: Sighting, region: list[Sighting], shared: float, in_view: float) -> float:
        """IoU over the Gaussians that both could see. `in_view` is the region's blend weight in the new view."""
        if region[-1].view == new.view:
            return 0
        seen_before = sum(self._visible[sighting.view][new.gaussians] for sighting in region) > 0
        # A sliver in common says nothing about the rest.
        return float(shared / max(new.weights @ seen_before + in_view - shared, 0.25 * new.weights.sum()))
