"""A scene that answers text: Gaussians hold weights over a table of captioned regions."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.camera import Camera
from deixis.model.field.captions import FieldRegion
from deixis.model.field.gaussians import RENDER_SIDE, Blend, Gaussians
from deixis.model.field.relevancy import Channel, Scores
from deixis.model.field.storage import read_field, write_field
from deixis.model.limits import MAX_QUERY_CHARACTERS, require_few

_OWNED = 0.5  # the weight above which a Gaussian belongs to a region

Point = tuple[float, float, float]


@dataclass(frozen=True)
class Match:
    """Positions are in the scene's own world frame."""

    caption: str
    score: float
    center: Point
    bounds: tuple[Point, Point]  # the lowest and the highest corner
    region: int  # its place in `LanguageField.regions`


@dataclass(frozen=True, eq=False)
class Rendering:
    relevancy: np.ndarray = field(repr=False)  # [height, width] from 0 to 1
    mask: np.ndarray = field(repr=False)  # bool [height, width]: the matches
    image: Image.Image  # the Gaussians' colours


@dataclass(eq=False, repr=False)
class LanguageField:
    """Gaussian g belongs to region `members[g, k]` by `weights[g, k]`."""

    gaussians: Gaussians
    members: Tensor
    weights: Tensor
    regions: list[FieldRegion]
    cameras: dict[str, Camera]
    captions: Channel
    image: Channel | None = None
    held_out: tuple[str, ...] = ()  # views that the build did not look at
    sightings: Tensor | None = None  # [regions]: how many key views have a mask of each
    caption_share: float = 0.5  # of a fused logit

    def __post_init__(self) -> None:
        self._has_captions = self.image is None or any(region.captions_by_view for region in self.regions)
        # What a user has corrected is believed over any picture.
        self._caption_shares = torch.tensor(
            [1 if one.corrected else self.caption_share for one in self.regions]
        ).float()
        self._latest: tuple[dict[str, Any], Blend] | None = None
        self._owned = self._list_owned()
        self.use(None)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], channel: str | None = None) -> "LanguageField":
        loaded = cls(**read_field(Path(folder).expanduser()))
        loaded.use(channel)
        return loaded

    def save(self, folder: str | os.PathLike[str]) -> None:
        write_field(self, Path(folder))

    def use(self, channel: str | None) -> None:
        """Answer from `captions`, `image` or both, `fused`. None is all that the field has."""
        offered = {"captions": [self.captions]} if self._has_captions else {}
        if self.image:
            offered["image"] = [self.image]
            offered |= {"fused": [self.captions, self.image]} if self._has_captions else {}
        if channel and channel not in offered:
            raise DeixisError(
                f"the field has no {channel} channel, only {', '.join(offered)}; build with channel=fused"
            )
        self.channel = channel or list(offered)[-1]
        self._channels = offered[self.channel]

    def query(self, text: str) -> list[Match]:
        """Matches, best first; none when nothing in the scene fits."""
        scored, matches = self._score(text), []
        scores, matched = scored.relevancy, scored.matched
        taken = np.zeros(len(self.gaussians), bool)
        owned = {index: self.gaussians_of(index) for index in matched.nonzero()[:, 0].tolist()}
        # Equal captions tie, and then a whole goes before its parts, which are not listed again.
        for index in sorted(owned, key=lambda i: (-round(float(scores[i]), 4), -len(owned[i]))):
            if (~taken[owned[index]]).sum() > 0.5 * len(owned[index]):
                taken[owned[index]] = True
                matches.append(Match(self.regions[index].caption, float(scores[index]), *self.extent(index), index))
        return matches

    def render(self, text: str, view: str | Camera) -> Rendering:
        """A heat map and mask for `text`, from a view of the scene by its file name or from any camera."""
        camera = self.camera(view)
        values = torch.cat([self._spread(text), self.gaussians.colours], 1)
        maps = _enlarged(self._blend(camera).draw(values), camera)
        return Rendering(maps[0], maps[1] > 0.5, Image.fromarray((255 * maps[2:]).astype(np.uint8).transpose(1, 2, 0)))

    def select(self, text: str) -> tuple[Tensor, Tensor]:
        """For each Gaussian, its relevancy from 0 to 1, and whether it belongs to a match."""
        relevancy, matched = self._spread(text).unbind(1)
        return relevancy, matched > _OWNED

    def silhouette(self, text: str, view: str | Camera) -> np.ndarray:
        """[height, width] from 0 to 1: the opacity of the matches' Gaussians, drawn with nothing in front of them."""
        camera = self.camera(view)
        cover = Blend.of(self.gaussians[self.select(text)[1]], camera.reduced(RENDER_SIDE)).cover()
        return _enlarged(cover[..., None], camera)[0]

    def camera(self, view: str | Camera) -> Camera:
        if isinstance(view, str) and view not in self.cameras:
            raise DeixisError(f"the scene has no view {view!r}; its first is {next(iter(self.cameras))!r}")
        return self.cameras[view] if isinstance(view, str) else view

    def gaussians_of(self, region: int) -> np.ndarray:
        """The indices of those that belong to a region."""
        if not 0 <= region < len(self.regions):
            raise DeixisError(f"the field's regions are 0 to {len(self.regions) - 1}, not {region}")
        return self._owned[region]

    def extent(self, region: int) -> tuple[Point, tuple[Point, Point]]:
        """The centre and bounds of a region that has Gaussians. Stray ones do not count."""
        points = self.gaussians.means.numpy()[self.gaussians_of(region)]
        low, centre, high = (tuple(row) for row in np.percentile(points, [2, 50, 98], axis=0).tolist())
        return centre, (low, high)

    def regions_along(self, origin: ArrayLike, direction: ArrayLike) -> list[int]:
        """The regions at the surface that a ray in the world frame meets first, wholes before their parts."""
        pose = np.eye(4)
        pose[:3] = np.c_[Rotation.align_vectors(direction, [0, 0, 1])[0].as_matrix(), np.asarray(origin)]
        focal = next(iter(self.cameras.values())).reduced(RENDER_SIDE).fx
        ray = Blend.of(self.gaussians, Camera(1, 1, focal, focal, 0.5, 0.5, np.linalg.inv(pose)))
        shares = torch.zeros(len(self.regions)).index_add(
            0, self.members[ray.gaussians].flatten(), (ray.weights[:, None] * self.weights[ray.gaussians]).flatten()
        )
        met = (shares > _OWNED * ray.weights.sum()).nonzero()[:, 0].tolist()
        return sorted((index for index in met if len(self._owned[index])), key=lambda index: -len(self._owned[index]))

    def _blend(self, camera: Camera) -> Blend:
        """The last is kept, so that more queries of one view cost little."""
        key, latest = camera.to_json(), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, Blend.of(self.gaussians, camera.reduced(RENDER_SIDE))
        return latest[1]

    def _list_owned(self) -> list[np.ndarray]:
        """Each region's Gaussians, so that a query need not pass over all of them."""
        gaussians, slots = np.nonzero(self.weights.numpy() > _OWNED)
        regions = self.members.numpy()[gaussians, slots]
        ends = np.bincount(regions, minlength=len(self.regions)).cumsum()
        return np.split(gaussians[regions.argsort(kind="stable")], ends[:-1])

    def _spread(self, text: str) -> Tensor:
        """[Gaussians, 2]: each one's relevancy, and its weight in the matches."""
        scores = self._score(text)
        spread = (by_region.index_select(0, self.members.flatten()) for by_region in (scores.heat, scores.matched))
        return torch.stack([(one.view_as(self.weights) * self.weights).amax(1) for one in spread], 1)

    def _score(self, text: str) -> Scores:
        if not text.strip():
            raise DeixisError("the query is empty")
        require_few(text, "characters of a query", MAX_QUERY_CHARACTERS)
        first, *second = (channel.logits(text) for channel in self._channels)
        return Scores.of(second[0].lerp(first, self._caption_shares) if second else first, self.sightings)


def _enlarged(small: Tensor, camera: Camera) -> np.ndarray:
    """[h, w, c] as [c, height, width] from 0 to 1."""
    return F.interpolate(small.permute(2, 0, 1)[None], camera.size[::-1], mode="bilinear")[0].clamp(0, 1).numpy()
