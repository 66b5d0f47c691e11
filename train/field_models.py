"""The models that a field's build asks. All are checked at once, and each is loaded only if a step is still to do."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from deixis.data.readers.reading import Reading
from deixis.data.readers.vqa import read_answers
from deixis.data.synthesis.crop_method import QUESTIONS
from deixis.data.synthesis.region_crops import EndpointViewer, RegionCrops, read_prompts
from deixis.eval.fingerprint import hash_checkpoint, hash_companion, hash_source
from deixis.model.checkpoint import find_model, read_manifest
from deixis.model.config import ModelConfig, Precision
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.errors import DeixisError, blame
from deixis.model.field.automatic_masks import automatic_masks
from deixis.model.field.building import Looker, Masker
from deixis.model.field.image_embedder import ImageEmbedder
from deixis.model.field.settings import FieldSettings
from deixis.model.field.view import View
from deixis.model.field.work_folder import WorkFolder
from deixis.model.grounded import GroundedModel
from deixis.model.nets.frozen import freeze_linears
from deixis.model.nets.sam import Sam
from deixis.model.recognizer import require_recognizer
from deixis.model.region import Region
from deixis.model.tiny import resolve_source


class FieldModels:
    def __init__(
        self,
        checkpoint: Path | str | None,
        settings: FieldSettings,
        work: WorkFolder,
        scratch: Path,
        precision: Precision = "auto",
        exporting: bool = False,
    ) -> None:
        """`scratch` takes tiny models. With `exporting`, crops will only be written out."""
        self.settings, self.work, self.precision = settings, work, precision
        self.questions = read_prompts(Path(settings.prompts).expanduser()) if settings.prompts else list(QUESTIONS)
        if settings.prompts and not (settings.captioner or settings.answers or exporting):
            raise DeixisError("prompts are for the crop method, which needs a captioner or answers")
        self.embedder = resolve_source(settings.embedder, scratch)
        self.captioner: Looker[list[list[str]]] | None = None
        self.looks: Looker[Tensor] | None = None
        self._sam_source: str | None = None  # None for a checkpoint whose SAM was trained

        if exporting or not settings.needs_checkpoint:
            self._sam_source = resolve_source(settings.sam or ModelConfig().sam, scratch)
        else:
            self._checkpoint = find_model(checkpoint)
            manifest = read_manifest(self._checkpoint)
            if "sampler" not in manifest.trained:
                raise DeixisError("this checkpoint cannot caption regions: no stage has trained its sampler")
            self.captioner = Looker([hash_checkpoint(self._checkpoint), precision, settings.zoom], self._describe)
            if settings.recognize:
                recognizer = hash_companion("recognizer", require_recognizer(self._checkpoint))
                self.captioner = Looker([self.captioner.key, recognizer], self._describe_and_name)
            if settings.sam or "sam_decoder" not in manifest.trained:
                self._sam_source = resolve_source(settings.sam, scratch) if settings.sam else manifest.model.sam
        sam = hash_source(self._sam_source) if self._sam_source else hash_checkpoint(self._checkpoint)
        self.masker = Masker([sam, precision, settings.clicks_per_side, settings.min_mask_quality], self._mask)

        if settings.answers:
            path = Path(settings.answers).expanduser()
            self._answers = read_answers(Reading(path, None, None, None), path)
            self.captioner = Looker([self._answers, self.questions], self._import)
        elif name := settings.captioner:
            self._asked = name if settings.endpoint else resolve_source(name, scratch)
            self._asked_key = [name, settings.endpoint] if settings.endpoint else [hash_source(self._asked), precision]
            self.captioner = Looker([self._asked_key, self.questions], self._ask)
        if settings.built_channel != "captions" and not exporting:
            self._image_source = resolve_source(settings.image_embedder, scratch)
            self.looks = Looker([hash_source(self._image_source), precision], self._look)

    @cached_property
    def image_embedder(self) -> ImageEmbedder:
        return ImageEmbedder(self._image_source, self.precision)

    @cached_property
    def _model(self) -> GroundedModel:
        return GroundedModel.from_pretrained(self._checkpoint, precision=self.precision)

    @cached_property
    def _sam(self) -> Sam:
        if self._sam_source is None:
            return self._model.network.sam
        sam = Sam(self._sam_source, choose_dtype(self.precision, choose_device())).to(choose_device())
        freeze_linears(sam.encoder)
        return sam

    @cached_property
    def _viewer(self) -> Any:
        if self.settings.endpoint:
            return EndpointViewer(self._asked, self.settings.endpoint)
        config = ModelConfig(backbone=self._asked, second_encoder=None, sam=str(self._sam_source))
        return GroundedModel.from_base(config, self.precision)

    def _mask(self, view: View) -> Tensor:
        image, sam, settings = view.image(), self._sam, self.settings
        return automatic_masks(sam, sam.encode(image), image.size, settings.clicks_per_side, settings.min_mask_quality)

    def _describe(self, view: View, masks: list[np.ndarray]) -> list[list[str]]:
        regions = [Region.mask(mask) for mask in masks]
        return [[text] for text in self._model.describe(view.image(), regions, zoom=self.settings.zoom)]

    def _describe_and_name(self, view: View, masks: list[np.ndarray]) -> list[list[str]]:
        image, captions = view.image(), self._describe(view, masks)
        labels = (self._model.recognize(image, 1, Region.mask(mask)) for mask in masks)
        return [texts + [label.text for label in some] for texts, some in zip(captions, labels, strict=True)]

    def _ask(self, view: View, masks: list[np.ndarray]) -> list[list[str]]:
        crops = self._crops(view, masks, self._asked_key)
        return crops.captions(crops.answer(self._viewer, str(self.settings.captioner)))

    def _import(self, view: View, masks: list[np.ndarray]) -> list[list[str]]:
        crops = self._crops(view, masks, None)
        with blame(self.settings.answers):
            return crops.captions(self._answers)

    def _crops(self, view: View, masks: list[np.ndarray], asked: Any) -> RegionCrops:
        # A folder for each view, so that no two ranks write to one journal.
        crops = RegionCrops(self.work.place("crops", [asked, view.fingerprint]), self.questions)
        crops.add(view, masks)
        return crops

    def _look(self, view: View, masks: list[np.ndarray]) -> Tensor:
        return self.image_embedder.things(view.image(), masks)
