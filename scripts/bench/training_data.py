"""Generated training sets, in the files that a user would bring."""

from typing import Any

import numpy as np

from deixis.data.corpus import Corpus, DataSettings, SourceSettings, prepare_corpus
from deixis.model.config import ModelConfig
from deixis.model.files import write_json
from deixis.model.nets.families import tower_side
from deixis.scripts.bench.setup import Setup, random_text

_QUESTION_WORDS, _ANSWER_WORDS = 10, 10  # about 30 tokens with the template
_MEDIAN_CHAT_WORDS, _CHAT_WORDS = 150, (5, 1400)  # log-normal, with a mean of about 240


def short_questions(setup: Setup, config: ModelConfig, images: int, questions: int) -> Corpus:
    return _chats(setup, config, np.full((images, questions), _ANSWER_WORDS))


def mixed_conversations(setup: Setup, config: ModelConfig, images: int) -> Corpus:
    lengths = _MEDIAN_CHAT_WORDS * np.random.default_rng(0).lognormal(size=(images, 1))
    return _chats(setup, config, lengths.clip(*_CHAT_WORDS).astype(int))


def outlined_objects(setup: Setup, config: ModelConfig, images: int, objects: int) -> Corpus:
    """Each object of an image has a name of its own."""
    rng, (width, height) = np.random.default_rng(0), setup.size
    annotations: list[dict[str, Any]] = []
    for image in range(images):
        for name, (x1, y1, x2, y2) in enumerate(setup.random_boxes(objects, rng)):
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [[x1, y1, x2, y1, x2, y2]]}
            annotations.append({"id": len(annotations), "image_id": image, "category_id": name, **shape})
    content = {
        "images": [
            {"id": i, "file_name": setup.write_image(i), "width": width, "height": height} for i in range(images)
        ],
        "categories": [{"id": name, "name": random_text(6, rng)} for name in range(objects)],
        "annotations": annotations,
    }
    return _prepared(setup, config, content)


def _chats(setup: Setup, config: ModelConfig, answer_words: np.ndarray) -> Corpus:
    rng, entries = np.random.default_rng(0), []
    for index, lengths in enumerate(answer_words):
        image = setup.write_image(index)
        for length in lengths:
            question, answer = random_text(_QUESTION_WORDS, rng), random_text(length, rng)
            messages = [{"from": "human", "value": f"<image>\n{question}?"}, {"from": "gpt", "value": f"{answer}."}]
            entries.append({"image": image, "conversations": messages})
    return _prepared(setup, config, entries)


def _prepared(setup: Setup, config: ModelConfig, content: Any) -> Corpus:
    write_json(path := setup.folder / "labels.json", content)
    data = DataSettings(train=[SourceSettings(path=str(path))], validation_share=0)
    return Corpus.open(prepare_corpus(data, setup.folder / "prepared", tower_side(config.backbone)))
