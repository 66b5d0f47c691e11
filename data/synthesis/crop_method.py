"""Labels for unlabelled photographs: SAM's masks, and three questions to a VLM about a crop of each."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from deixis.data.readers.reading import mask_object
from deixis.data.records import Record, clean, new_record
from deixis.data.synthesis.journal import Journal
from deixis.model.drawing import save_picture
from deixis.model.field.automatic_masks import automatic_masks
from deixis.model.field.crops import crop_for_captioning
from deixis.model.files import hash_files, write_text
from deixis.model.grounded import GroundedModel
from deixis.model.image import load_image
from deixis.model.nets.sam import Sam, to_mask
from deixis.model.progress import progress_bar

QUESTIONS = (
    "What is the object in the foreground?",
    "Give a short noun phrase for it that starts with 'A'.",
    "Describe it in three different ways, one on each line.",
)
# A small model otherwise spends its answer on "The image is a close-up of", or on the letter A.
_ANSWER_STARTS = dict(zip(QUESTIONS, ("It is a", "A", "1."), strict=True))
_CLICKS_PER_SIDE = 12
_ANSWER_TOKENS = 48
# These describe the crop's padding, or nothing.
_EMPTY = re.compile(r"\b(object|background)$", re.IGNORECASE)
_LIST_ITEM = re.compile(r"(?:^|\n|\s(?=\d[.)]\s))\s*(?:\d[.)]\s|[-*]\s)?")


class CropLabeller:
    """Works in `folder`, which keeps each finished step: masks, crops, and LLaVA's VQA questions and answers."""

    def __init__(self, folder: Path, photographs: Sequence[Path], questions: Sequence[str]) -> None:
        self.folder, self.questions = folder, questions
        self._keys = {path: hash_files([path])[:16] for path in photographs}
        self._masks = Journal(folder / "masks.journal", "key")

    def find_masks(self, sam: Sam, most: int, min_quality: float) -> None:
        """Also writes the crops, and `questions.jsonl` about them."""
        for path, key in progress_bar(self._keys.items(), "masks", unit="image"):
            if key not in self._masks.entries:
                image = load_image(path)
                logits = automatic_masks(sam, sam.encode(image), image.size, _CLICKS_PER_SIDE, min_quality)
                likeliest = _thingness(logits > 0).argsort(descending=True)[:most]
                masks = [mask for one in logits[likeliest] if (mask := to_mask(one, image.size)).any()]
                for number, mask in enumerate(masks):
                    save_picture(crop_for_captioning(image, mask), self.folder / f"crops/{key}-{number}.jpg")
                self._masks.add(
                    {"key": key, "size": image.size, "objects": [mask_object(None, mask) for mask in masks]}
                )
        write_text(
            self.folder / "questions.jsonl",
            "".join(json.dumps(one) + "\n" for chain in self._chains() for one in chain),
        )

    def answer(self, model: GroundedModel, name: str) -> dict[str, str]:
        """Ask each crop's questions in turn, each with the answers before it."""
        journal = Journal(self.folder / "answers.jsonl", "question_id")
        for chain in progress_bar(list(self._chains()), "captions", unit="crop"):
            history: list[tuple[str, str]] = []
            for question in chain:
                key, text = question["question_id"], question["text"]
                if journal.entries.get(key, {}).get("model_id") != name:
                    crop, start = self.folder / question["image"], _ANSWER_STARTS.get(text, "")
                    reply = model.chat(
                        crop, text, history=history, answer_start=start, max_new_tokens=_ANSWER_TOKENS
                    ).text
                    journal.add(
                        {
                            "question_id": key,
                            "prompt": text,
                            "text": reply,
                            "answer_id": key,
                            "model_id": name,
                            "metadata": {},
                        }
                    )
                history.append((text, journal.entries[key]["text"]))
        return {key: entry["text"] for key, entry in journal.entries.items()}

    def records(self, answers: dict[str, str]) -> Iterator[Record]:
        """An object's descriptions come from all answers but the first, which only sets the subject."""
        for path, key in self._keys.items():
            entry = self._masks.entries[key]
            record = new_record(str(path), str(path.absolute()), entry["size"])
            record["model_labelled"] = True
            for number, one in enumerate(entry["objects"]):
                chain = self._chain(f"{key}-{number}")
                said = [
                    text
                    for asked in chain[len(chain) > 1 :]
                    for text in _descriptions(answers.get(asked["question_id"], ""))
                ]
                record["objects"].append(one | {"descriptions": list(dict.fromkeys(said))})
            yield record

    def question_ids(self) -> set[str]:
        return {question["question_id"] for chain in self._chains() for question in chain}

    def _chains(self) -> Iterator[list[dict[str, Any]]]:
        for key in dict.fromkeys(self._keys.values()):
            yield from (self._chain(f"{key}-{number}") for number in range(len(self._masks.entries[key]["objects"])))

    def _chain(self, crop: str) -> list[dict[str, Any]]:
        # An id stands for its question and those before it, so other prompts never reuse an answer.
        ids = (xxhash.xxh32_hexdigest(repr(self.questions[: at + 1]).encode()) for at in range(len(self.questions)))
        return [
            {"question_id": f"{crop}-{tag}", "image": f"crops/{crop}.jpg", "text": text, "category": "region"}
            for tag, text in zip(ids, self.questions, strict=True)
        ]


def _thingness(masks: Tensor) -> Tensor:
    """Higher for large, compact masks [n, h, w] that keep off the borders. Sky and ground make unreadable crops."""
    areas = masks.float().mean((1, 2))
    longest = torch.maximum(masks.any(1).float().mean(1), masks.any(2).float().mean(1))
    edges = masks[:, 0], masks[:, -1], masks[:, :, 0], masks[:, :, -1]
    touched = torch.stack([edge.any(1) for edge in edges]).sum(0)
    return areas**1.5 / longest**2 * 0.1 ** (touched - 1).clamp_min(0)


def _descriptions(answer: str) -> list[str]:
    """The first sentence of each item. A last one that was cut off is left out."""
    items = [clean(item) for item in _LIST_ITEM.split(answer) if item.strip()]
    if len(items) > 1 and items[0].endswith(".") and not items[-1].endswith("."):
        items.pop()
    return [text for item in items if len(text := item.split(". ")[0].strip(' ."')) > 2 and not _EMPTY.search(text)]
