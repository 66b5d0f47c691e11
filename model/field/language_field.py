"""A scene that answers text: Gaussians hold weights over a table of captioned regions."""

import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.spatial.transform import Rotation
from torch import Tensor

from deixis.model import hub
from deixis.model.config import Settings, parse
from deixis.model.errors import DeixisError, blame
from deixis.model.field.camera import Camera
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.gaussians import RENDER_SIDE, Blend, Gaussians
from deixis.model.files import atomic_folder, read_versioned_json, write_json
from deixis.model.limits import MAX_QUERY_CHARACTERS, require_few
from deixis.model.tensors import TensorReader, write_tensors

FORMAT_VERSION = 1
# Relevancy is over 0.5 when the query is closer to a region than all of these are, as in LERF.
_CANONICAL = ("object", "things", "stuff", "texture")
_SHARPNESS = 10
_MIN_RELEVANCY = 0.6
_RUNNER_UP_GAP = 0.15  # a region this much less similar than the best one is a different thing
_OWNED = 0.5  # the weight above which a Gaussian belongs to a region

Point = tuple[float, float, float]
_Four = tuple[float, float, float, float]


class FieldRegion(Settings):
    caption: str
    captions_by_view: dict[str, str]


class _StoredCamera(Settings):
    width: PositiveInt
    height: PositiveInt
    fx: PositiveFloat
    fy: PositiveFloat
    cx: float
    cy: float
    world_to_camera: tuple[_Four, _Four, _Four, _Four]
    distortion: tuple[float, float, float, float, float]


class _Description(Settings):
    format_version: int = FORMAT_VERSION
    embedder: str
    regions: list[FieldRegion]
    cameras: dict[str, _StoredCamera] = Field(min_length=1)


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


class LanguageField:
    def __init__(
        self,
        gaussians: Gaussians,
        members: Tensor,
        weights: Tensor,
        regions: list[FieldRegion],
        embeddings: Tensor,
        cameras: dict[str, Camera],
        embedder: TextEmbedder,
    ) -> None:
        """Gaussian g belongs to region `members[g, k]` by `weights[g, k]`. `embeddings` is [regions, width]."""
        self.gaussians, self.members, self.weights = gaussians, members, weights
        self.regions, self.embeddings, self.cameras, self.embedder = regions, embeddings, cameras, embedder
        self._baseline = (embeddings @ embedder(_CANONICAL).T).amax(1)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "LanguageField":
        folder = Path(folder).expanduser()
        path = folder / "field.json"
        description = parse(_Description, read_versioned_json(path, FORMAT_VERSION), path)
        stored = TensorReader(folder, "field")
        try:
            gaussians = Gaussians(*(stored[part.name] for part in fields(Gaussians)))
            members, weights, embeddings = stored["members"], stored["weights"], stored["embeddings"]
        except KeyError as name:
            raise DeixisError(f"{folder}: the tensor {name} is missing") from None
        regions, lengths = len(description.regions), {len(one) for one in (*vars(gaussians).values(), members, weights)}
        if len(embeddings) != regions or len(lengths) > 1 or not ((members >= 0) & (members < regions)).all():
            raise DeixisError(f"{path}: it does not fit the tensors beside it")
        embedder = TextEmbedder(hub.locate(description.embedder, folder, folder))
        with blame(path):
            cameras = {name: Camera.from_json(camera.model_dump()) for name, camera in description.cameras.items()}
        return cls(gaussians, members, weights, description.regions, embeddings, cameras, embedder)

    def save(self, folder: str | os.PathLike[str]) -> None:
        with atomic_folder(Path(folder)) as draft:
            source = hub.bundle(self.embedder.source, draft / "embedder")
            cameras: dict[str, Any] = {name: camera.to_json() for name, camera in self.cameras.items()}
            embedder = "./embedder" if hub.is_local(source) else source
            write_json(
                draft / "field.json",
                _Description(embedder=embedder, regions=self.regions, cameras=cameras).model_dump(),
            )
            tables = {"members": self.members, "weights": self.weights, "embeddings": self.embeddings}
            write_tensors(draft, "field", (vars(self.gaussians) | tables).items())

    def query(self, text: str) -> list[Match]:
        """Matches, best first; none when nothing in the scene fits."""
        scores, matched = self._score(text)
        matches = []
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
        small = Blend.of(self.gaussians, camera.reduced(RENDER_SIDE)).draw(
            torch.cat([self._spread(text), self.gaussians.colours], 1)
        )
        maps = F.interpolate(small.permute(2, 0, 1)[None], camera.size[::-1], mode="bilinear")[0].clamp(0, 1).numpy()
        return Rendering(maps[0], maps[1] > 0.5, Image.fromarray((255 * maps[2:]).astype(np.uint8).transpose(1, 2, 0)))

    def select(self, text: str) -> tuple[Tensor, Tensor]:
        """For each Gaussian, its relevancy from 0 to 1, and whether it belongs to a match."""
        relevancy, matched = self._spread(text).unbind(1)
        return relevancy, matched > _OWNED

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

    @cached_property
    def _owned(self) -> list[np.ndarray]:
        """Each region's Gaussians, so that a query need not pass over all of them."""
        gaussians, slots = np.nonzero(self.weights.numpy() > _OWNED)
        regions = self.members.numpy()[gaussians, slots]
        ends = np.bincount(regions, minlength=len(self.regions)).cumsum()
        return np.split(gaussians[regions.argsort(kind="stable")], ends[:-1])

    def _spread(self, text: str) -> Tensor:
        """[Gaussians, 2]: each one's relevancy, and its weight in the matches."""
        by_region = torch.stack([values.float() for values in self._score(text)], 1)
        return (by_region[self.members] * self.weights[..., None]).amax(1)

    def _score(self, text: str) -> tuple[Tensor, Tensor]:
        """For each region, its relevancy from 0 to 1, and whether it matches."""
        if not text.strip():
            raise DeixisError("the query is empty")
        require_few(text, "characters of a query", MAX_QUERY_CHARACTERS)
        similarity = self.embeddings @ self.embedder([text])[0]
        relevancy = torch.sigmoid(_SHARPNESS * (similarity - self._baseline))
        return relevancy, (relevancy >= _MIN_RELEVANCY) & (similarity >= similarity.max() - _RUNNER_UP_GAP)
