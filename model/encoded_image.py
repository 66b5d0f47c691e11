"""One image at inference, with each encoder run on first need and at most once."""

from functools import cached_property

import torch
from PIL import Image
from torch import Tensor

from deixis.model.compact_mask import CompactMask
from deixis.model.nets.sam import prompts_at_once, to_mask
from deixis.model.network import Features, GroundedNetwork
from deixis.model.results import Detection, Instance
from deixis.model.tiling import Window


class EncodedImage:
    def __init__(self, network: GroundedNetwork, image: Image.Image) -> None:
        self.network, self.image, self.size = network, image, image.size

    @cached_property
    def tower(self) -> Tensor:
        return self._run("tower")

    @cached_property
    def dense(self) -> Tensor:
        second = self._run("second") if self.network.second else None
        return self.network.dense_features(self.tower, second, [self.size])

    @cached_property
    def aligned(self) -> Tensor | None:
        return self.network.aligned_features(self.tower, [self.size])

    @cached_property
    def sam(self) -> Tensor:
        return self.network.sam.encode(self.image)

    def tile(self, window: Window) -> "EncodedImage":
        return self if window == (0, 0, *self.size) else EncodedImage(self.network, self.image.crop(window))

    def features(self, *, dense: bool, sam: bool = False) -> Features:
        outlines = {0: self.sam} if sam else {}
        return Features(self.tower, self.dense, outlines, self.aligned) if dense else Features(self.tower, sam=outlines)

    def outline(self, detections: list[Detection]) -> list[Instance]:
        """Let SAM draw their masks."""
        instances, chunk = [], prompts_at_once(self.network.device)
        for start in range(0, len(detections), chunk):
            some = detections[start : start + chunk]
            corners = torch.tensor([one.box for one in some]).view(-1, 2, 2) / torch.tensor(self.size)
            extra = None if some[0].prompt is None else torch.stack([one.prompt for one in some])
            logits, _ = self.network.sam.segment(self.sam, self.size, corners, extra)
            masks = (CompactMask.of(to_mask(one[0], self.size)) for one in logits)
            instances += [Instance(one.box, mask, one.score) for one, mask in zip(some, masks, strict=True)]
        return instances

    def _run(self, name: str) -> Tensor:
        encoder = self.network.encoders[name]
        return encoder(encoder.prepare(self.image)[None].to(self.network.device))
