"""Building a language field: masks on key views, joined in 3D, captioned, and embedded. Each step is kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.captions import embed_captions
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.geometry import Geometry
from deixis.model.field.image_embedder import ImageEmbedder
from deixis.model.field.key_views import choose_key_views
from deixis.model.field.language_field import LanguageField
from deixis.model.field.lifting import RegionLifter
from deixis.model.field.relevancy import Channel
from deixis.model.field.scene import Scene
from deixis.model.field.settings import FieldSettings
from deixis.model.field.view import View
from deixis.model.field.work_folder import Share, WorkFolder, alone, digest
from deixis.model.nets.sam import to_mask

Result = TypeVar("Result")


@dataclass(frozen=True)
class Masker:
    key: Any  # all that its masks depend on, besides the view
    run: Callable[[View], Tensor]  # logits [masks, h, w] over the image


@dataclass(frozen=True)
class Looker(Generic[Result]):
    """Something that is asked about a view's masks: a captioner, or an image embedder."""

    key: Any
    run: Callable[[View, list[np.ndarray]], Result]


class FieldBuild:
    """Every rank calls `prepare`, which leaves all slow work in `work`. Then one calls `field`."""

    def __init__(
        self, scene: Scene, settings: FieldSettings, masker: Masker, work: WorkFolder, share: Share = alone
    ) -> None:
        self.scene, self.settings, self.masker, self.work, self.share = scene, settings, masker, work, share
        self.held_out = _matching(scene, settings.hold_out)
        used = [view for view in scene if view.name not in self.held_out]
        if not used:
            raise DeixisError("hold_out leaves no view to build from")
        self.geometry = Geometry(replace(scene, views=used), settings, work)

    @cached_property
    def keys(self) -> list[View]:
        return choose_key_views(self.geometry.scene.views, self.geometry.gaussians.means, self.settings.key_views)

    def prepare(self, captioner: Looker[list[list[str]]] | None = None, looks: Looker[Tensor] | None = None) -> None:
        """`captioner` gives any number of captions for each mask, and `looks` a unit vector for each."""
        self.share("field", [self.work.claim])
        self.geometry.make(self.share)
        self.share("field masks", [partial(self._logits, view) for view in self.keys])
        self.share("field regions", [lambda: self._lifted])
        if captioner:
            self.share("field captions", [partial(self._captions, captioner, *one) for one in self.best_views])
        if looks:
            self.share("field image channel", [partial(self._looks, looks, *one) for one in self.best_views])

    def field(
        self,
        embedder: TextEmbedder,
        captioner: Looker[list[list[str]]] | None,
        image: tuple[Looker[Tensor], ImageEmbedder] | None = None,
    ) -> LanguageField:
        captions: list[dict[str, str]] = [{} for _ in range(int(self._lifted["sightings"][:, 0].max()) + 1)]
        for view, chosen in self.best_views:
            for region, texts in zip(chosen, self._captions(captioner, view, chosen), strict=True) if captioner else ():
                for count, text in enumerate(filter(str.strip, texts), start=1):
                    captions[region][view.name if count == 1 else f"{view.name} #{count}"] = text
        regions, by_captions = embed_captions(captions, embedder, self.settings.calibrate)

        by_image = None
        if image:
            looks, model = image
            vectors = torch.cat([self._looks(looks, *one) for one in self.best_views])
            owners = torch.tensor([region for _, chosen in self.best_views for region in chosen])
            sums = torch.zeros(len(regions), vectors.shape[1]).index_add(0, owners, vectors)
            by_image = Channel(F.normalize(sums, dim=1), model, model.calibration)
        cameras = {view.name: view.camera for view in self.scene}
        tables = self._lifted["members"], self._lifted["weights"]
        scoring = self._lifted["sightings"][:, 0].bincount(), self.settings.caption_share
        return LanguageField(
            self.geometry.gaussians, *tables, regions, cameras, by_captions, by_image, self.held_out, *scoring
        )

    @cached_property
    def best_views(self) -> list[tuple[View, dict[int, int]]]:
        """Key views, each with the regions that look largest in it, and the numbers of their masks."""
        region, view, mask, rank = self._lifted["sightings"].T
        best = [(rank < self.settings.captions_per_region) & (view == number) for number in range(len(self.keys))]
        return [
            (key, dict(zip(region[here].tolist(), mask[here].tolist(), strict=True)))
            for key, here in zip(self.keys, best, strict=True)
            if here.any()
        ]

    def masks(self, view: View, chosen: dict[int, int]) -> list[np.ndarray]:
        return [to_mask(logits, view.camera.size) for logits in self._logits(view)[list(chosen.values())]]

    def _masks_key(self, view: View) -> str:
        return digest(self.masker.key, view.fingerprint)

    def _logits(self, view: View) -> Tensor:
        return self.work.tensors("masks", self._masks_key(view), lambda: {"logits": self.masker.run(view)})["logits"]

    @cached_property
    def _lifted(self) -> Mapping[str, Tensor]:
        inputs = self.geometry.key, [self._masks_key(view) for view in self.keys], self.settings.refine_steps
        return self.work.tensors("regions", inputs, self._lift)

    def _lift(self) -> dict[str, Tensor]:
        lifter = RegionLifter(self.geometry.gaussians)
        for view in self.keys:
            lifter.add_view(view, self._logits(view))
        if not lifter.regions:
            raise DeixisError("SAM found nothing that has depth; try a lower min_mask_quality")
        members, weights = lifter.weights(self.settings.refine_steps)
        sightings = [
            (number, one.view, one.mask, rank)
            for number, region in enumerate(lifter.regions)
            for rank, one in enumerate(sorted(region, key=lambda one: -one.area))
        ]
        return {"members": members, "weights": weights, "sightings": torch.tensor(sightings)}

    def _captions(self, captioner: Looker[list[list[str]]], view: View, chosen: dict[int, int]) -> list[list[str]]:
        inputs = captioner.key, self._masks_key(view), list(chosen.values())
        return self.work.json("captions", inputs, lambda: captioner.run(view, self.masks(view, chosen)))

    def _looks(self, looks: Looker[Tensor], view: View, chosen: dict[int, int]) -> Tensor:
        inputs = looks.key, self._masks_key(view), list(chosen.values())
        stored = self.work.tensors("looks", inputs, lambda: {"vectors": looks.run(view, self.masks(view, chosen))})
        return stored["vectors"]


def _matching(scene: Scene, patterns: Sequence[str]) -> tuple[str, ...]:
    names = set()
    for pattern in patterns:
        found = [
            view.name
            for view in scene
            if pattern in (view.name, view.image_path.stem) or fnmatchcase(view.name.lower(), pattern.lower())
        ]
        if not found:
            raise DeixisError(f"hold_out: the scene has no view {pattern!r}; its first is {scene.views[0].name!r}")
        names.update(found)
    return tuple(sorted(names))
