"""Naming what an image or a region shows, with no list of classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from deixis.model import hub, label_search
from deixis.model.branches import PREFIX, Layout
from deixis.model.checkpoint import merge_lora
from deixis.model.companions import SHIPPED, find_companion, load_companion_weights, read_companion
from deixis.model.config import ModelConfig
from deixis.model.devices import cast_weights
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


class Recognizer:
    def __init__(self, network: RecognizerNetwork, shares_tower: bool = False) -> None:
        self.network, self.shares_tower = network, shares_tower
        self._stepper = Stepper(network, "sdpa")

    @classmethod
    def beside(cls, holder: GroundedNetwork, network: RecognizerNetwork) -> "Recognizer":
        """Ready for inference where `holder` is. It gives up its own tower if the holder's is the same."""
        own, other = network.config, holder.config
        shares = (own.backbone, own.image_side) == (other.backbone, other.image_side) and "tower" not in holder.trained
        if shares:
            del network.tower
        merge_lora(network)  # type: ignore[arg-type]
        network.place(holder.device, holder.dtype)
        network.freeze()
        if not shares:
            cast_weights(network.tower, next(holder.tower.parameters()).dtype)
            freeze_linears(network.tower)
        return cls(network, shares)

    @classmethod
    def load(cls, folder: Path, holder: GroundedNetwork) -> "Recognizer":
        network = RecognizerNetwork(read_companion("recognizer", folder), holder.dtype)
        load_companion_weights(network, folder)
        return cls.beside(holder, network)

    @torch.no_grad()
    def recognize(self, seen: EncodedImage, top_k: int, region: Region | None, search: Search) -> list[Label]:
        if not isinstance(top_k, int) or not 1 <= top_k <= MAX_LABELS:
            raise DeixisError(f"top_k is a whole number from 1 to {MAX_LABELS}, not {top_k!r}")
        if search not in get_args(Search):
            raise DeixisError(f"search is one of {', '.join(get_args(Search))}, not {search!r}")
        if region is not None and region.snap:
            region.bounds(seen.size)
            mask = to_mask(seen.network.sam.outline(seen.sam, seen.size, region), seen.size)
            region = Region.mask(mask) if mask.any() else region
        own: Any = None if self.shares_tower else self.network.tower
        tower = seen.tower if own is None else own(own.prepare(seen.image)[None].to(self.network.device))
        return self.name(tower, seen.size, top_k, region, search)

    @torch.no_grad()
    def name(
        self, tower: Tensor, size: Size, top_k: int, region: Region | None = None, search: Search = "one-shot"
    ) -> list[Label]:
        """From the tower's features [1, tokens, width] of an image of `size`."""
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
