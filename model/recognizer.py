"""Naming what an image or a region shows, with no list of classes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import torch
from PIL import Image
from torch import Tensor

from deixis.model import hub, label_search
from deixis.model.branches import PREFIX, Layout
from deixis.model.checkpoint import CONFIG, find_folder, merge_lora, read_manifest
from deixis.model.companions import (
    SHIPPED,
    find_companion,
    load_companion_weights,
    read_companion,
    require_companion,
)
from deixis.model.config import ModelConfig
from deixis.model.devices import cast_weights, choose_device, choose_dtype
from deixis.model.encoded_image import EncodedImage
from deixis.model.errors import DeixisError
from deixis.model.image import Size
from deixis.model.label_rows import Labelled
from deixis.model.nets.frozen import freeze_linears
from deixis.model.nets.recognizer import RecognizerNetwork
from deixis.model.nets.sam import to_mask
from deixis.model.network import GroundedNetwork
from deixis.model.region import Region
from deixis.model.results import Label
from deixis.model.stepper import Stepper

Search = Literal["one-shot", "greedy", "beam"]
MAX_LABELS = 100
_BEAMS = 3


def find_recognizer(folder: Path | None, model: ModelConfig) -> Path | None:
    """A model folder's own, or else the shipped one if that has the same backbone."""
    if own := folder and find_companion("recognizer", folder):
        return own
    shipped = find_companion("recognizer", SHIPPED)
    names = (model.backbone, read_companion("recognizer", shipped).backbone) if shipped else ()
    return shipped if len({hub.split_revision(name)[0] for name in names}) == 1 and not model.tower else None


def require_recognizer(source: str | os.PathLike[str] | None) -> Path:
    """The one that a release, a run or, without a `source`, the shipped checkpoint uses."""
    folder = None if source is None else find_folder(source)
    held = find_recognizer(folder, read_manifest(folder).model) if folder and (folder / CONFIG).exists() else None
    return held or require_companion("recognizer", source)


def load_recognizer(folder: Path, dtype: torch.dtype) -> RecognizerNetwork:
    network = RecognizerNetwork(read_companion("recognizer", folder), dtype)
    load_companion_weights(network, folder)
    return network


class Recognizer:
    def __init__(self, network: RecognizerNetwork) -> None:
        self.network, self._stepper = network, Stepper(network, "sdpa")

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str] | None = None) -> "Recognizer":
        """On its own, without a grounded model."""
        device = choose_device()
        tower_dtype = choose_dtype("auto", device)
        dtype = torch.float32 if device.type == "cpu" else tower_dtype
        return cls._ready(load_recognizer(require_recognizer(source), dtype), device, dtype, tower_dtype)

    @classmethod
    def beside(cls, holder: GroundedNetwork, network: RecognizerNetwork) -> "Recognizer":
        """Where `holder` is. It gives up its own tower if the holder's is the same."""
        own, other = network.config, holder.config
        if (own.backbone, own.image_side) == (other.backbone, other.image_side) and "tower" not in holder.trained:
            del network.tower
        return cls._ready(network, holder.device, holder.dtype, next(holder.tower.parameters()).dtype)

    @classmethod
    def _ready(
        cls, network: RecognizerNetwork, device: torch.device, dtype: torch.dtype, tower_dtype: torch.dtype
    ) -> "Recognizer":
        merge_lora(network)  # type: ignore[arg-type]
        network.place(device, dtype)
        network.freeze()
        if hasattr(network, "tower"):
            cast_weights(network.tower, tower_dtype)
            freeze_linears(network.tower)
        return cls(network)

    @property
    def shares_tower(self) -> bool:
        return not hasattr(self.network, "tower")

    @torch.no_grad()
    def encode(self, image: Image.Image) -> Tensor:
        """[1, tokens, width], by its own tower."""
        tower = self.network.tower
        return tower(tower.prepare(image)[None].to(self.network.device))

    @torch.no_grad()
    def recognize(self, seen: EncodedImage, top_k: int, region: Region | None, search: Search) -> list[Label]:
        if region is not None and region.snap:
            region.bounds(seen.size)
            mask = to_mask(seen.network.sam.outline(seen.sam, seen.size, region), seen.size)
            region = Region.mask(mask) if mask.any() else region
        return self.name(seen.tower if self.shares_tower else self.encode(seen.image), seen.size, top_k, region, search)

    @torch.no_grad()
    def name(
        self, tower: Tensor, size: Size, top_k: int, region: Region | None = None, search: Search = "one-shot"
    ) -> list[Label]:
        """From the tower's features [1, tokens, width] of an image of `size`."""
        if not isinstance(top_k, int) or not 1 <= top_k <= MAX_LABELS:
            raise DeixisError(f"top_k is a whole number from 1 to {MAX_LABELS}, not {top_k!r}")
        if search not in get_args(Search):
            raise DeixisError(f"search is one of {', '.join(get_args(Search))}, not {search!r}")
        with self._stepper.lock:
            speller = _Speller(self.network, self._stepper, tower, size, region)
            if search == "one-shot":
                return label_search.one_shot(speller, top_k)
            return label_search.one_by_one(speller, top_k, _BEAMS if search == "beam" else 1)


class _Speller:
    """The image is read once. Each path is then read whole, as a new branch, since most have a token or two."""

    def __init__(
        self, network: RecognizerNetwork, stepper: Stepper, tower: Tensor, size: Size, region: Region | None
    ) -> None:
        self._network, self._stepper, labels = network, stepper, network.labels
        self.spell = labels.decode
        row = labels.pack([Labelled(regions=[] if region is None else [(labels.cells(region, size), [])])])
        self._prefix, self._branches = len(row.ids), PREFIX
        layout = Layout.of([(self._prefix, [])], pictured={0})  # a region's query joins the prefix
        self._query = stepper.start(network.embed(row, tower), layout, row.query_slots[-1:], labels.two_way(layout))
        self._controls = [index for index in network.codec.control_ids if index < network.vocabulary]

    def first_tokens(self, count: int) -> list[tuple[int, float]]:
        return self._likeliest(self._query, count, is_later=False)[0]

    def read(self, paths: Sequence[label_search.Path]) -> tuple[Tensor, list[float]]:
        lengths = [len(path) for path in paths]
        layout = Layout.of([(self._prefix, [0] * self._branches + lengths)], pictured={0})[self._prefix :]
        self._branches += len(paths)
        states = self._stepper.step(torch.tensor([token for path in paths for token in path]), layout)
        states = states[torch.tensor(lengths).cumsum(0) - 1]
        return states, self._network.end_logits(states).double().sigmoid().tolist()

    def next_tokens(self, states: Tensor, count: int) -> list[list[tuple[int, float]]]:
        return self._likeliest(states, count, is_later=True)

    def _likeliest(self, states: Tensor, count: int, is_later: bool) -> list[list[tuple[int, float]]]:
        scores = self._network.token_log_probabilities(states, torch.tensor([int(is_later)]))
        scores[:, self._controls] = -torch.inf
        best = scores.topk(min(count, scores.shape[1] - len(self._controls)))
        pairs = zip(best.indices.tolist(), best.values.double().exp().tolist(), strict=True)
        return [list(zip(tokens, chances, strict=True)) for tokens, chances in pairs]
