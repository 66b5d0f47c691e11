"""Images and their conversations, packed into one sequence with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from deixis.model.branches import Layout
from deixis.model.codec import Codec, Tokens
from deixis.model.config import SamplerSettings
from deixis.model.conversation import Mention, Target
from deixis.model.image import Size
from deixis.model.nets.sampler import Geometry
from deixis.model.region import Region


@dataclass(frozen=True)
class Group:
    """Conversations about one image, which is of `size`; None for text alone."""

    size: Size | None
    conversations: Sequence[Tokens]
    shared: int  # how many leading tokens they have in common: the prefix

    @classmethod
    def of(cls, size: Size | None, conversations: Sequence[Tokens], codec: Codec) -> "Group":
        """The prefix runs past the image, for as long as the conversations agree."""
        first = conversations[0]
        shared = 0
        # A branch keeps its regions, and the token whose state predicts its answer.
        while (
            first.ids[shared] != codec.region
            and all(one.ids[shared] == first.ids[shared] for one in conversations)
            and all(shared + 1 < len(one.ids) and not one.is_answer[shared + 1] for one in conversations)
        ):
            shared += 1
        return cls(size, conversations, shared)

    def __len__(self) -> int:
        return self.shared + sum(len(one.ids) - self.shared for one in self.conversations)


@dataclass(frozen=True)
class Row:
    """Slots are indices into `ids`; images are indices into `sizes`."""

    ids: Tensor  # [tokens]
    layout: Layout
    last_slots: Tensor  # [conversations]
    label_slots: Tensor  # [labels]: where a state predicts an answer token
    labels: Tensor
    sizes: list[Size]
    image_slots: Tensor
    regions: list[Region]
    region_slots: Tensor
    region_images: Tensor
    geometry: Geometry
    captions: dict[int, list[int]]  # by slot, the tokens of the caption that a region is to be given
    mentions: list[Mention]
    phrases: list[list[int]]  # the tokens of each mention
    seg_slots: Tensor
    seg_images: Tensor

    @property
    def targets(self) -> list[Target]:
        """Of all mentions, joined."""
        return [target for mention in self.mentions for target in mention.targets or ()]


def pack(groups: Sequence[Group], codec: Codec, sampler: SamplerSettings) -> Row:
    tokens: list[int] = []
    is_answer: list[bool] = []
    last_slots, image_of_group, phrases = [], [], []
    sizes: list[Size] = []
    captions = {}
    for group in groups:
        image_of_group.append(len(sizes))
        sizes += [group.size] if group.size else []
        tokens += group.conversations[0].ids[: group.shared]
        is_answer += [False] * group.shared
        for one in group.conversations:
            if one.is_caption:
                slot = len(tokens) - group.shared + one.ids.index(codec.region)
                captions[slot] = list(compress(one.ids, one.is_answer))[:-1]
            tokens += one.ids[group.shared :]
            is_answer += one.is_answer[group.shared :]
            last_slots.append(len(tokens) - 1)
            phrases += [one.ids[start:end] for start, end in codec.phrase_ranges(one.ids)[: len(one.mentions)]]

    ids = torch.tensor(tokens)
    lengths = [(group.shared, [len(one.ids) - group.shared for one in group.conversations]) for group in groups]
    layout = Layout.of(lengths, pictured={index for index, group in enumerate(groups) if group.size})
    image_of_token = torch.tensor(image_of_group)[layout.group]
    answer_slots, image_slots, region_slots, seg_slots = (
        found.nonzero()[:, 0]
        for found in (torch.tensor(is_answer), ids == codec.image, ids == codec.region, ids == codec.seg)
    )
    conversations = [one for group in groups for one in group.conversations]
    regions = [region for one in conversations for region in one.regions]
    region_images = image_of_token[region_slots]
    return Row(
        ids=ids,
        layout=layout,
        last_slots=torch.tensor(last_slots),
        label_slots=answer_slots - 1,
        labels=ids[answer_slots],
        sizes=sizes,
        image_slots=image_slots,
        regions=regions,
        region_slots=region_slots,
        region_images=region_images,
        geometry=region_geometry(regions, [sizes[image] for image in region_images], sampler),
        captions=captions,
        mentions=[mention for one in conversations for mention in one.mentions],
        phrases=phrases,
        seg_slots=seg_slots,
        seg_images=image_of_token[seg_slots],
    )


def region_geometry(regions: Sequence[Region], sizes: Sequence[Size], sampler: SamplerSettings) -> Geometry:
    """With no regions, the geometry of one stand-in: see `at_least_one`."""
    points = [region.sample_points(size, sampler.points) for region, size in zip(regions, sizes, strict=True)]
    return Geometry.of(np.stack(points or [np.zeros((sampler.points, 2), np.float32)]), sampler)


def at_least_one(items: Tensor) -> Tensor:
    """`items`, or one item of zeros if there are none.

    Under ZeRO every rank must run every trained module, or the others wait for ever. So a row that has no image,
    region or phrase runs a stand-in whose result has no weight.
    """
    return items if len(items) else items.new_zeros(1, *items.shape[1:])
