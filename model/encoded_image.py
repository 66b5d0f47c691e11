"""One image at inference, with each encoder run on first need and at most once."""

from functools import cached_property

from PIL import Image
from torch import Tensor

from deixis.model.network import Features, GroundedNetwork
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
    def sam(self) -> Tensor:
        return self.network.sam.encode(self.image)

    def tile(self, window: Window) -> "EncodedImage":
        return self if window == (0, 0, *self.size) else EncodedImage(self.network, self.image.crop(window))

    def features(self, *, dense: bool, sam: bool = False) -> Features:
        return Features(self.tower, self.dense if dense else None, {0: self.sam} if sam else {})

    def _run(self, name: str) -> Tensor:
        encoder = self.network.encoders[name]
        return encoder(encoder.prepare(self.image)[None].to(self.network.device))
