"""The crop method on masks that are given, as a field's are."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deixis.data.readers.reading import Reading, mask_object
from deixis.data.readers.vqa import Question
from deixis.data.synthesis.crop_method import CropLabeller
from deixis.data.synthesis.writers import EndpointWriter
from deixis.model.config import parse
from deixis.model.drawing import save_picture
from deixis.model.errors import DeixisError
from deixis.model.field.crops import crop_for_captioning
from deixis.model.field.view import View
from deixis.model.field.work_folder import digest
from deixis.model.files import write_text
from deixis.model.results import Reply


class RegionCrops(CropLabeller):
    """A question's id depends on its view and masks alone, so answers fit any folder with the same crops."""

    def __init__(self, folder: Path, questions: Sequence[str]) -> None:
        super().__init__(folder, [], questions)

    def add(self, view: View, masks: Sequence[np.ndarray]) -> None:
        objects = [mask_object(None, mask) for mask in masks]
        key = self._keys[view.image_path] = digest(view.fingerprint, [one["mask"] for one in objects])
        if key not in self._masks.entries:
            image = view.image()
            for number, mask in enumerate(masks):
                save_picture(crop_for_captioning(image, mask), self.folder / f"crops/{key}-{number}.jpg")
            self._masks.add({"key": key, "size": image.size, "objects": objects})

    def write_questions(self) -> int:
        lines = [json.dumps(question) + "\n" for chain in self._chains() for question in chain]
        write_text(self.folder / "questions.jsonl", "".join(lines))
        return len(lines)

    def captions(self, answers: dict[str, str]) -> list[list[str]]:
        """Those of each mask that was added."""
        if missing := self.question_ids() - answers.keys():
            raise DeixisError(
                f"question {min(missing)} has no answer; "
                "the scene, prompts and settings must be those that the questions were exported with"
            )
        return [one["descriptions"] for record in self.records(answers) for one in record["objects"]]


class EndpointViewer:
    """Answers a `CropLabeller` through an OpenAI-compatible endpoint, which cannot be told how to start."""

    def __init__(self, model: str, url: str) -> None:
        self._writer = EndpointWriter(model, url, temperature=0)

    def chat(self, crop: Path, question: str, history: Sequence[tuple[str, str]], **_: Any) -> Reply:
        texts = [*(text for turn in history for text in turn), question]
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)
        ]
        picture = {"url": f"data:image/jpeg;base64,{base64.b64encode(crop.read_bytes()).decode()}"}
        messages[0]["content"] = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": texts[0]}]
        return Reply(self._writer(messages), [])


def read_prompts(path: Path) -> list[str]:
    lines = Reading(path, None, None, None).json_lines(path)
    if not (texts := [parse(Question, line, f"{path}: {label}").text for label, line in lines]):
        raise DeixisError(f"{path}: it holds no question")
    return texts
