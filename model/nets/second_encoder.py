"""A second frozen vision transformer, such as DINOv2, whose dense features join the tower's."""

from dataclasses import dataclass

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, to_tensor

from deixis.model import hub
from deixis.model.devices import like_weights
from deixis.model.frames import Fit, fit_square


@dataclass(frozen=True)
class SquareInput:
    side: int
    fit: Fit
    mean: list[float]
    std: list[float]
    resample: int = Image.Resampling.BILINEAR

    def __call__(self, image: Image.Image) -> Tensor:
        """[3, side, side]."""
        square = fit_square(image, self.side, self.fit, self.mean, self.resample)
        return normalize(to_tensor(square), self.mean, self.std)


class SecondEncoder(nn.Module):
    """Pixels to [images, grid * grid, width]. The input is sized so that its patches line up with the tower's."""

    def __init__(self, source: str, grid: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = hub.load_model(transformers.AutoModel, source, dtype)
        statistics = hub.load(transformers.AutoImageProcessor, source)
        side = grid * self.model.config.patch_size
        self.prepare = SquareInput(side, "stretch", list(statistics.image_mean), list(statistics.image_std))
        self.grid, self.width = grid, self.model.config.hidden_size
        self.values = grid**2 * self.width

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(like_weights(pixels, self)).last_hidden_state[:, -(self.grid**2) :]
