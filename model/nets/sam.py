"""SAM and SAM 2 behind one interface: encode an image once, then draw a mask for each click or box."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from deixis.model import hub
from deixis.model.devices import cast_weights, like_weights
from deixis.model.errors import DeixisError
from deixis.model.frames import cut_to_image, windows
from deixis.model.image import Size
from deixis.model.nets.encoder_attention import use_plain_attention
from deixis.model.nets.sam_checkpoint import load_sam_checkpoint
from deixis.model.nets.second_encoder import SquareInput
from deixis.model.region import Region

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class SamEncoder(nn.Module):
    """Pixels to [images, values]: the feature maps of `shapes`, finest first, flattened and joined."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.vision_encoder
        prompts = model.config.prompt_encoder_config
        width, grid = prompts.hidden_size, prompts.image_size // prompts.patch_size
        self.is_sam2 = isinstance(model, transformers.Sam2Model)
        self.prepare = SquareInput(prompts.image_size, "stretch" if self.is_sam2 else "pad-corner", _MEAN, _STD)
        self.shapes = [(width, grid, grid)]
        if self.is_sam2:
            self.shapes[:0] = [(width // 8, 4 * grid, 4 * grid), (width // 4, 2 * grid, 2 * grid)]
            # These two run once an image, so they belong to the frozen half.
            self.narrow = nn.ModuleList([model.mask_decoder.conv_s0, model.mask_decoder.conv_s1])
            del model.mask_decoder.conv_s0, model.mask_decoder.conv_s1
            self.no_memory = model.no_memory_embedding
            use_plain_attention(self.model)
        self.values = sum(math.prod(shape) for shape in self.shapes)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(like_weights(pixels, self))
        if not self.is_sam2:
            return output.last_hidden_state.flatten(1)
        fine, middle, coarse = output.fpn_hidden_states
        maps = self.narrow[0](fine), self.narrow[1](middle), coarse + self.no_memory.view(-1, 1, 1)
        return torch.cat([one.flatten(1) for one in maps], 1)

    def unflatten(self, features: Tensor) -> list[Tensor]:
        pieces = features.split([math.prod(shape) for shape in self.shapes], 1)
        return [piece.unflatten(1, shape) for piece, shape in zip(pieces, self.shapes, strict=True)]


class Sam(nn.Module):
    def __init__(self, source: str, dtype: torch.dtype) -> None:
        super().__init__()
        model = _load(source).eval()
        self.encoder = SamEncoder(model)
        self.decoder = model.mask_decoder
        # Stays in fp32: bf16 would move a prompt by several pixels.
        self.prompt_encoder = model.prompt_encoder
        self.places: Tensor
        self.register_buffer("places", model.get_image_wide_positional_embeddings().detach(), persistent=False)
        self.width: int = self.places.shape[1]
        cast_weights(self.encoder, dtype)
        cast_weights(self.decoder, dtype)

    @torch.no_grad()
    def encode(self, image: Image.Image) -> Tensor:
        """One image's features, [values]."""
        return self.encoder(self.encoder.prepare(image)[None].to(self.places.device))[0]

    def decode(
        self, features: Tensor, sizes: list[Size], corners: Tensor, extra: Tensor | None = None, several: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Mask logits [prompts, masks, h, w] that span the image, and SAM's estimate of their IoU [prompts, masks].

        Each prompt has its image's `features` and size. `corners` is [prompts, 1, 2] for clicks or [prompts, 2, 2]
        for boxes, x, y in the unit frame. `extra` [prompts, width] is one more prompt token. With `several`, each
        prompt gives three masks, from part to whole.
        """
        side, fit = self.encoder.prepare.side, self.encoder.prepare.fit
        pixels = corners * windows(sizes, side, fit)[:, 1:].to(corners.device) * side
        if corners.shape[1] == 1:
            labels = torch.ones(len(pixels), 1, 1, dtype=torch.long, device=pixels.device)
            sparse, dense = self.prompt_encoder(pixels[:, None], labels, None, None)
        else:
            sparse, dense = self.prompt_encoder(None, None, pixels.view(-1, 1, 4), None)
        if extra is not None:
            # SAM has learned to ignore its padding token, so a prompt that starts at zero starts harmless.
            sparse = torch.cat([sparse, (self.prompt_encoder.not_a_point_embed.weight + extra)[:, None, None]], 2)
        *fine, coarse = self.encoder.unflatten(like_weights(features, self.decoder))
        logits, quality, *_ = self.decoder(
            image_embeddings=coarse,
            image_positional_embeddings=self.places.to(coarse.dtype).expand_as(coarse),
            sparse_prompt_embeddings=sparse.to(coarse.dtype),
            dense_prompt_embeddings=dense.to(coarse.dtype),
            multimask_output=several,
            **({"high_resolution_features": fine} if fine else {}),
        )
        return cut_to_image(logits[:, 0].float(), sizes, side, fit), quality[:, 0].float()

    @torch.no_grad()
    def segment(
        self, features: Tensor, size: Size, corners: Tensor, extra: Tensor | None = None, several: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`decode` for any number of prompts on one image, whose `features` are [values]."""
        chunk, results = prompts_at_once(features.device), []
        for start in range(0, len(corners), chunk):
            some = corners[start : start + chunk].to(features.device)
            token = None if extra is None else extra[start : start + chunk]
            results.append(self.decode(features.expand(len(some), -1), [size] * len(some), some, token, several))
        logits, quality = zip(*results, strict=True)
        return torch.cat(logits), torch.cat(quality)

    def outline(self, features: Tensor, size: Size, region: Region) -> Tensor:
        """Mask logits [h, w] of the object under a click or in a box."""
        corners = torch.tensor(region.bounds(size)).view(1, 2, 2) / torch.tensor(size)
        is_click = region.kind == "point"
        logits, quality = self.segment(features, size, corners[:, :1] if is_click else corners, several=is_click)
        return logits[0, quality[0].argmax()]

    def pool(self, features: Tensor, size: Size, logits: Tensor) -> Tensor:
        """[width]: the mean of SAM's own features under a mask."""
        prepare = self.encoder.prepare
        maps = cut_to_image(self.encoder.unflatten(features[None])[-1].float(), [size], prepare.side, prepare.fit)[0]
        weights = F.adaptive_avg_pool2d(logits.sigmoid()[None], maps.shape[-1])
        return (maps * weights).sum((1, 2)) / weights.sum().clamp_min(1e-6)


def prompts_at_once(device: torch.device) -> int:
    # On a CPU, more than one overflows the processor's cache and is slower.
    return 32 if device.type == "cuda" else 1


def to_mask(logits: Tensor, size: Size) -> np.ndarray:
    """Logits [h, w] as bool [height, width]."""
    return (F.interpolate(logits[None, None], size[::-1], mode="bilinear")[0, 0] > 0).cpu().numpy()


def _load(source: str) -> Any:
    if Path(source).is_file():
        return load_sam_checkpoint(source)
    family = hub.load(transformers.AutoConfig, source).model_type
    if family not in ("sam", "sam2", "sam2_video"):
        raise DeixisError(f"{source}: expected SAM or SAM 2, not {family}")
    return hub.load_model(transformers.SamModel if family == "sam" else transformers.Sam2Model, source, torch.float32)
