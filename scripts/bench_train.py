"""`deixis bench train`: the real training step beside stock transformers + PEFT, on the same samples."""

import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from deixis.data.corpus import Corpus, DataSettings, SourceSettings, prepare_corpus
from deixis.model.config import ModelConfig
from deixis.model.devices import choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.files import write_json
from deixis.model.nets.backbone import tower_side
from deixis.model.network import GroundedNetwork
from deixis.model.tiny import resolve_source
from deixis.scripts.stock_trainer import LORA, LORA_RATE, PROJECTOR_RATE, train_stock
from deixis.train import ranks
from deixis.train.plan import StagePlan
from deixis.train.recipe import EngineSettings, StageRecipe

_WORDS = [
    "red",
    "blue",
    "small",
    "large",
    "old",
    "left",
    "right",
    "front",
    "dog",
    "cup",
    "chair",
    "table",
    "window",
    "tree",
    "car",
    "man",
    "woman",
    "near",
    "behind",
    "with",
]
_QUESTION_WORDS, _ANSWER_WORDS = 10, 10  # about 30 tokens with the template
_LOSS_TOLERANCE = 0.02


@dataclass(frozen=True)
class Workload:
    backbone: str
    questions: int
    images: int
    steps: int

    @property
    def batch(self) -> int:
        return self.questions * self.images


@dataclass(frozen=True)
class _Timing:
    step_ends: list[float]  # the first step is the warm-up
    first_loss: float

    def summary(self, batch: int) -> dict[str, Any]:
        seconds = np.diff(self.step_ends)
        speed = batch * len(seconds) / seconds.sum()
        return {"samples_per_second": speed, "step_seconds": seconds.round(3).tolist(), "first_loss": self.first_loss}


def bench_train(work: Workload) -> dict[str, Any]:
    """Both sides train LoRA and the projector on the language loss, and read and encode images in every step."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        device = ranks.device()
        dtype = choose_dtype("auto", device)
        # The language loss never runs SAM, so it need not be downloaded.
        config = ModelConfig(
            backbone=resolve_source(work.backbone, folder), sam=resolve_source("tiny:sam2", folder), second_encoder=None
        )
        corpus = Corpus.open(
            prepare_corpus(_write_data(folder, work), folder / "prepared", tower_side(config.backbone))
        )
        recipe = StageRecipe(
            train={"lora": LORA_RATE, "projector": PROJECTOR_RATE},
            tasks={"chat": work.questions},
            batch=work.batch,
            flip=False,
        )
        plan = StagePlan.of(recipe, corpus, config, trained=set(), seed=0)
        stock = _time_stock(config, plan, corpus, dtype, folder)
        with ranks.process_group():
            ours = _time_deixis(config, plan, corpus, dtype, folder)

    if abs(ours.first_loss / stock.first_loss - 1) > _LOSS_TOLERANCE:
        raise DeixisError(f"the two sides disagree: first losses {ours.first_loss:.4f} and {stock.first_loss:.4f}")
    sides = {"deixis": ours.summary(work.batch), "baseline": stock.summary(work.batch)}
    return {
        "ratio": sides["deixis"]["samples_per_second"] / sides["baseline"]["samples_per_second"],
        **sides,
        "workload": asdict(work) | {"precision": str(dtype).removeprefix("torch.")},
        "hardware": torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads",
    }


def _write_data(folder: Path, work: Workload) -> DataSettings:
    rng = np.random.default_rng(0)
    entries = []
    for index in range(work.images * (work.steps + 1)):
        Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((640, 480)).save(folder / f"{index}.jpg")
        for _ in range(work.questions):
            question, answer = (" ".join(rng.choice(_WORDS, count)) for count in (_QUESTION_WORDS, _ANSWER_WORDS))
            messages = [{"from": "human", "value": f"<image>\n{question}?"}, {"from": "gpt", "value": f"{answer}."}]
            entries.append({"image": f"{index}.jpg", "conversations": messages})
    write_json(folder / "chats.json", entries)
    return DataSettings(train=[SourceSettings(path=str(folder / "chats.json"))], validation_share=0)


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _time_deixis(config: ModelConfig, plan: StagePlan, corpus: Corpus, dtype: torch.dtype, folder: Path) -> _Timing:
    from deixis.train.engine import Engine

    network = GroundedNetwork(config, dtype)
    network.add_lora(LORA)
    engine = Engine(network, plan, corpus, EngineSettings(cache_gb=0), folder)
    steps = [(engine.step(batches, 1)["language"], _now()) for batches in engine.steps(0)]
    engine.close()
    return _Timing([end for _, end in steps], steps[0][0])


def _time_stock(config: ModelConfig, plan: StagePlan, corpus: Corpus, dtype: torch.dtype, folder: Path) -> _Timing:
    schedule = plan.schedule
    records = [corpus.train[visit.record] for step in range(schedule.steps) for visit in schedule.visits(step)]
    samples = [(record["image"], chat["turns"][0]) for record in records for chat in record["chats"]]
    ends: list[float] = []
    losses = train_stock(config.backbone, samples, schedule.batch, dtype, folder / "stock", lambda: ends.append(_now()))
    return _Timing(ends, losses[0])
