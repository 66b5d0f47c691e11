"""The recognizer's sequences: an image is a prefix that ends in a query, and each label is a branch off it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deixis.model.branches import Layout
from deixis.model.codec import Codec
from deixis.model.conversation import Turn
from deixis.model.frames import Fit, windows
from deixis.model.image import Size
from deixis.model.region import Region

MAX_LABEL_TOKENS = 24
_PROMPT = "Objects?"
_REGION_POINTS = 1024


@dataclass(frozen=True)
class Labelled:
    """One image's labels as tokens: of all of it, and of regions, which are given as shares of the tower's cells."""

    labels: Sequence[list[int]] = ()
    regions: Sequence[tuple[Tensor, list[int]]] = ()


@dataclass(frozen=True)
class LabelRow:
    """Slots are indices into `ids`. A query stands for what is to be named: a whole image, or a region."""

    ids: Tensor  # [tokens]
    layout: Layout
    image_slots: Tensor
    query_slots: Tensor  # [queries]
    query_images: Tensor
    query_is_region: Tensor
    query_cells: Tensor  # [queries, cells], each summing to 1
    label_slots: Tensor  # [tokens of labels]
    before_slots: Tensor  # the same, for the state that predicts each
    is_last: Tensor  # the same, for whether its label ends with it


@dataclass(frozen=True)
class LabelCodec:
    """It holds no weights, so worker processes can have it."""

    codec: Codec
    grid: int  # the tower's cells on a side, its pixels on a side, and how an image is fitted into them
    side: int
    fit: Fit
    opening: list[int] = field(init=False)  # the chat template around the image and the prompt

    def __post_init__(self) -> None:
        object.__setattr__(self, "opening", self.codec.encode([Turn([_PROMPT])], (1, 1), finished=False).ids)

    def encode(self, label: str) -> list[int]:
        return self.codec.encode_text(f" {label}")[:MAX_LABEL_TOKENS]

    def decode(self, ids: Sequence[int]) -> str:
        """Empty if the tokens spell no label."""
        text = " ".join(self.codec.decode(list(ids)).split())
        return text if text.isprintable() and "\ufffd" not in text and any(map(str.isalnum, text)) else ""

    def cells(self, region: Region, size: Size) -> Tensor:
        """[cells]: the share of `region` in each."""
        origin, extent = windows([size], self.side, self.fit)[0].numpy()
        points = origin + extent * region.sample_points(size, _REGION_POINTS)
        x, y = (points * self.grid).astype(int).clip(0, self.grid - 1).T
        return torch.from_numpy(np.bincount(y * self.grid + x, minlength=self.grid**2) / _REGION_POINTS).float()

    def pack(self, images: Sequence[Labelled]) -> LabelRow:
        """A region's branch begins with its own query."""
        ids: list[int] = []
        queries: list[tuple[int, int, bool]] = []
        tokens: list[tuple[int, int, bool]] = []
        cells, lengths, whole = [], [], torch.full((self.grid**2,), self.grid**-2)
        for image, one in enumerate(images):
            ids += [*self.opening, self.codec.region]
            queries.append((of_image := len(ids) - 1, image, False))
            cells.append(whole)
            branches = []
            for region, label in [*((None, label) for label in one.labels), *one.regions]:
                before, start = of_image, len(ids)
                if region is not None:
                    ids.append(self.codec.region)
                    queries.append((before := start, image, True))
                    cells.append(region)
                for count, token in enumerate(label, start=1):
                    tokens.append((len(ids), before, count == len(label)))
                    before = len(ids)
                    ids.append(token)
                branches.append(len(ids) - start)
            lengths.append((len(self.opening) + 1, branches))
        joined, layout = torch.tensor(ids), Layout.of(lengths, pictured=range(len(images)))
        of_queries, of_tokens = (torch.tensor(some, dtype=torch.long).view(-1, 3).T for some in (queries, tokens))
        image_slots = (joined == self.codec.image).nonzero()[:, 0]
        return LabelRow(joined, layout, image_slots, *of_queries, torch.stack(cells), *of_tokens)  # type: ignore[call-arg]

    def two_way(self, layout: Layout) -> Layout:
        """What attention is planned from."""
        return layout.two_way(self.codec.image_start, self.codec.image_tokens)
