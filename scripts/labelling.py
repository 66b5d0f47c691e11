"""`deixis data label`: its folder, and its three jobs."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deixis.data.images import list_images
from deixis.data.readers.native import check_output, write_native
from deixis.data.readers.reading import Reading
from deixis.data.readers.vqa import read_answers
from deixis.data.records import Record
from deixis.data.sources import has_labels, read_records
from deixis.data.synthesis.box_masks import add_masks
from deixis.data.synthesis.crop_method import QUESTIONS, CropLabeller
from deixis.data.synthesis.journal import Journal
from deixis.data.synthesis.mask_names import add_names
from deixis.data.synthesis.region_crops import read_prompts
from deixis.eval.fingerprint import hash_companion
from deixis.model import hub
from deixis.model.config import ModelConfig
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.files import read_json, require_free, write_json
from deixis.model.grounded import GroundedModel
from deixis.model.nets.sam import Sam
from deixis.model.progress import progress_bar
from deixis.model.recognizer import Recognizer, require_recognizer


class LabelJob:
    def __init__(self, path: Path, out: Path, sam: str) -> None:
        self.path, self.out, self.sam = path, out, sam
        self.result = out / "labels.jsonl"
        check_output(self.result)
        if out.resolve().is_relative_to(path.resolve()):
            raise DeixisError(f"{out} lies inside {path}, where its crops would be taken for photographs")

    def has_labels(self) -> bool:
        return has_labels(self.path)

    def outline_boxes(self, images: Path | None, classes: Path | None) -> dict[str, Any]:
        records = read_records(self.path, images, classes)
        self._claim({})
        journal = Journal(self.out / "masks.journal", "key")
        return self._write(add_masks(progress_bar(records, "masks", unit="image"), self._load_sam(), journal))

    def caption_photographs(
        self, answerer: Path | str | None, most: int, min_quality: float, prompts: Path | None
    ) -> dict[str, Any]:
        """`answerer` is a file of answers, a model's name, or None to stop at the questions."""
        labeller = self._find_masks(read_prompts(prompts) if prompts else list(QUESTIONS), most, min_quality)
        wanted = labeller.question_ids()
        if answerer is None:
            return {"questions": str(self.out / "questions.jsonl"), "count": len(wanted)}
        if isinstance(answerer, Path):
            answers = read_answers(Reading(answerer, None, None, None), answerer)
            if missing := wanted - answers.keys():
                raise DeixisError(
                    f"{answerer}: {len(missing)} questions have no answer, the first being {min(missing)}"
                )
        else:
            config = ModelConfig(backbone=hub.pin(answerer), second_encoder=None, sam=hub.pin(self.sam))
            answers = labeller.answer(GroundedModel.from_base(config), answerer)
        return self._write(labeller.records(answers))

    def name_photographs(self, model: str | None, most: int, min_quality: float) -> dict[str, Any]:
        model = model or os.environ.get("DEIXIS_MODEL") or None
        identity = hash_companion("recognizer", require_recognizer(model))
        records = list(self._find_masks(list(QUESTIONS), most, min_quality).records({}))
        recognizer, journal = Recognizer.from_pretrained(model), Journal(self.out / "names.journal", "key")
        return self._write(add_names(progress_bar(records, "names", unit="image"), recognizer, identity, journal))

    def _find_masks(self, questions: list[str], most: int, min_quality: float) -> CropLabeller:
        photographs = list_images(self.path) if self.path.is_dir() else [self.path]
        if not photographs:
            raise DeixisError(f"{self.path}: it holds neither labels nor photographs")
        self._claim({"masks_per_image": most, "min_quality": min_quality})
        labeller = CropLabeller(self.out, photographs, questions)
        labeller.find_masks(self._load_sam(), most, min_quality)
        return labeller

    def _claim(self, settings: dict[str, Any]) -> None:
        marker, settings = self.out / ".labelling.json", {"sam": self.sam, **settings}
        if not marker.exists():
            require_free(self.out)
            write_json(marker, settings)
        elif (earlier := read_json(marker)) != settings:
            raise DeixisError(f"{self.out} was started with {earlier}; use those settings, or another --out")

    def _load_sam(self) -> Sam:
        device = choose_device()
        return Sam(hub.pin(self.sam), choose_dtype("auto", device)).to(device)

    def _write(self, records: Iterable[Record]) -> dict[str, Any]:
        return {"labels": str(self.result), "records": write_native(records, self.result)}
