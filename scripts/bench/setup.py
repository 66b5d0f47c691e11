"""What the benchmarks share: their models, generated images, and the clock."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from deixis.model.config import ModelConfig, Precision
from deixis.model.devices import choose_device
from deixis.model.errors import DeixisError
from deixis.model.shapes import WORDS
from deixis.model.tiny import resolve_source
from deixis.train.recipe import load_recipe

Result = TypeVar("Result")
_FULL_SIZE = {"backbone": "random:llava-7b", "second_encoder": "random:dinov2-large", "sam": "random:sam2-large"}
_UNUSED = {"second_encoder": None, "sam": "tiny:sam2"}


@dataclass(frozen=True)
class Setup:
    """The command's options. Where one is None, each benchmark has a default for the CPU and one for a GPU."""

    folder: Path
    backbone: str | None = None
    sam: str | None = None
    second_encoder: str | None = None
    precision: Precision = "auto"
    questions: int | None = None
    images: int | None = None
    regions: int | None = None
    tokens: int | None = None
    side: int = 640
    steps: int = 3
    data: Path | None = None
    blocks: int | None = None

    @property
    def on_gpu(self) -> bool:
        return choose_device().type == "cuda"

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name() if self.on_gpu else f"{torch.get_num_threads()} CPU threads"

    @property
    def size(self) -> tuple[int, int]:
        return self.side, self.side * 3 // 4

    def unresolved(self) -> ModelConfig:
        """The default model or, on a GPU, the shapes of the `llava-7b` recipe's."""
        given = {name: source for name in _FULL_SIZE if (source := getattr(self, name))}
        if not self.on_gpu:
            return ModelConfig(**given)
        return load_recipe("llava-7b").model.model_copy(update=_FULL_SIZE | {"tower": None} | given)

    def model(self, *needed: str) -> ModelConfig:
        """Encoders that are not `needed` are left out or tiny, so that they need not be downloaded."""
        config = self.unresolved().model_copy(update={k: v for k, v in _UNUSED.items() if k not in needed})
        return config.model_copy(update={k: resolve_source(v, self.folder) for k, v in config.sources().items()})

    def write_image(self, seed: int) -> str:
        path, blobs = self.folder / f"{seed}.jpg", np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
        Image.fromarray(blobs).resize(self.size).save(path)
        return str(path)

    def random_boxes(self, count: int, rng: np.random.Generator) -> list[list[float]]:
        """x1, y1, x2, y2 in pixels."""
        corners, extents = rng.uniform(0, 0.5, (count, 2)), rng.uniform(0.1, 0.5, (count, 2))
        return (np.hstack([corners, corners + extents]) * (self.size * 2)).tolist()


def random_text(words: int, rng: np.random.Generator) -> str:
    return " ".join(rng.choice(WORDS.split(), words))


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], Result], repeats: int) -> tuple[float, Result]:
    """The median of the seconds, and the last result. The caller warms up first."""
    seconds = []
    for _ in range(repeats):
        began = now()
        result = work()
        seconds.append(now() - began)
    return statistics.median(seconds), result


def require_agreement(what: str, difference: float, tolerance: float) -> dict[str, Any]:
    if not difference <= tolerance:
        raise DeixisError(f"the two sides disagree: {what} is {difference:.4g}, and may be {tolerance}")
    return {"measure": what, "difference": difference, "tolerance": tolerance}


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
