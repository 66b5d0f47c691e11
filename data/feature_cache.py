"""Outputs of frozen encoders on disk, keyed by their weights, their preprocessing and the image's pixels."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.files import atomic


@dataclass(frozen=True)
class EncoderInput:
    """One image for one encoder: its features if they were cached, and otherwise its pixels."""

    pixels: Tensor | None = None
    features: Tensor | None = None
    path: Path | None = None  # where the features belong once computed

    def pinned(self) -> "EncoderInput":
        """In memory that a GPU can copy from while it computes."""
        pixels, features = (None if one is None else one.pin_memory() for one in (self.pixels, self.features))
        return EncoderInput(pixels, features, self.path)


@dataclass(frozen=True)
class EncoderFeed:
    """The data loader's side of an encoder. It holds no weights, so worker processes can have it."""

    prepare: Callable[[Image.Image], Tensor]
    folder: Path | None  # None when the encoder trains or the cache is off
    bytes_each: int  # of one image's features

    @classmethod
    def of(cls, encoder: Any, cache: Path | None) -> "EncoderFeed":
        size = encoder.values * next(encoder.parameters()).element_size()
        if cache is None:
            return cls(encoder.prepare, None, size)
        # What preprocessing makes of a fixed picture stands for the preprocessing.
        probe = encoder.prepare(Image.radial_gradient("L").crop((0, 0, 200, 120)).convert("RGB"))
        digest = xxhash.xxh3_64(repr(getattr(encoder, "layers", None)).encode())
        for tensor in (probe, *encoder.state_dict().values()):
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return cls(encoder.prepare, cache / digest.hexdigest(), size)

    def load(self, image: Image.Image, key: str | None) -> EncoderInput:
        """`key` is the image's hash, or None for a picture that will not come again."""
        path = self.folder / f"{key}.safetensors" if self.folder and key else None
        if path and path.exists():
            try:
                return EncoderInput(features=load_file(path)["features"])
            except SafetensorError:  # cut short by a power loss: compute it again
                path.unlink(missing_ok=True)
        return EncoderInput(self.prepare(image), path=path)


class FeatureCache:
    """Runs encoders for what was not cached, and stores the results until its budget is spent."""

    def __init__(self, folder: Path, budget_bytes: float, writers: int) -> None:
        used = sum(path.stat().st_size for path in folder.glob("*/[!.]*.safetensors"))
        # Checkpoints share the disk, and matter more.
        free = shutil.disk_usage(folder if folder.exists() else folder.parent).free
        self.budget = min(budget_bytes, (used + free) / 2)
        self._room = (self.budget - used) / writers

    def encode(self, encoder: Any, inputs: Sequence[EncoderInput], device: torch.device) -> Tensor:
        """[inputs, ...] on `device`."""
        pixels = [one.pixels.to(device, non_blocking=True) for one in inputs if one.pixels is not None]
        trains = any(parameter.requires_grad for parameter in encoder.parameters())
        # On a CPU batching gains nothing, and would make the rounding depend on what was cached.
        chunk = 1 if device.type == "cpu" and not trains else max(1, len(pixels))
        computed = (row for at in range(0, len(pixels), chunk) for row in encoder(torch.stack(pixels[at : at + chunk])))
        results = [
            next(computed) if one.features is None else one.features.to(device, non_blocking=True) for one in inputs
        ]
        for one, features in zip(inputs, results, strict=True):
            if one.path and features.nbytes <= self._room and not one.path.exists():
                self._room -= features.nbytes
                try:
                    with atomic(one.path) as draft:
                        draft.write_bytes(save({"features": features.cpu().contiguous()}))
                except DeixisError:  # the disk is full, and training can do without
                    self._room = 0
        return torch.stack(results)
