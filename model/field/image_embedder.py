"""Masked things and queries as unit vectors in one space, by a SigLIP or CLIP model."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from deixis.model import hub
from deixis.model.config import Precision
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.field.crops import crop_for_captioning, crop_with_surroundings
from deixis.model.field.relevancy import Calibration
from deixis.model.nets.encoder_attention import use_plain_attention
from deixis.model.nets.frozen import freeze_linears

_BATCH = 8
_SURROUNDINGS = 0.1  # the weight in pooling of a patch outside the mask; one inside has 1 more
_MATCH_LOGIT = -6.3  # of SigLIP's own sigmoid, which was fitted to whole captions and so is low for any short query
_SHARE_OF_SCALE = 0.5  # of the model's own temperature


class ImageEmbedder:
    def __init__(self, source: str, precision: Precision = "auto") -> None:
        self.source = source
        family = hub.load(transformers.AutoConfig, source).model_type
        if family not in ("siglip", "clip"):
            raise DeixisError(f"{source}: expected a SigLIP or CLIP model with both towers, not {family}")
        self._is_siglip, self._device = family == "siglip", choose_device()
        self._dtype = choose_dtype(precision, self._device)
        self._model = hub.load_model(transformers.AutoModel, source, self._dtype).to(self._device)
        freeze_linears(self._model)
        use_plain_attention(self._model.vision_model)
        self._tokenizer = hub.load(transformers.AutoTokenizer, source)
        self._prepare = hub.load(transformers.AutoImageProcessor, source)

    @property
    def calibration(self) -> Calibration:
        """SigLIP has learned how similar a match is. CLIP has not, and gets LERF's canonical phrases."""
        scale = self._model.logit_scale.float().exp().item()
        if not self._is_siglip:
            return Calibration(sharpness=_SHARE_OF_SCALE * scale)
        threshold = (_MATCH_LOGIT - self._model.logit_bias.item()) / scale
        return Calibration.at(threshold, _SHARE_OF_SCALE * scale, canonical=False)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """[texts, width] on the CPU. SigLIP was trained on lower case, padded to its full length."""
        length = self._model.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True, "split_special_tokens": True}
        ids = self._tokenizer([text.lower() for text in texts], return_tensors="pt", **options)["input_ids"]
        return _unit(self._model.get_text_features(ids.to(self._device)).pooler_output)

    @torch.no_grad()
    def things(self, image: Image.Image, masks: Sequence[np.ndarray]) -> Tensor:
        """[masks, width] on the CPU."""
        embed = self._pooled if self._is_siglip else self._cut_out
        return _unit(torch.cat([embed(image, masks[at : at + _BATCH]) for at in range(0, len(masks), _BATCH)]))

    def _cut_out(self, image: Image.Image, masks: Sequence[np.ndarray]) -> Tensor:
        pixels = self._pixels([crop_for_captioning(image, mask) for mask in masks])
        return self._model.get_image_features(pixels).pooler_output

    def _pooled(self, image: Image.Image, masks: Sequence[np.ndarray]) -> Tensor:
        """The tower sees a thing in its surroundings, and its pooling layer looks mostly at the thing."""
        crops, insides = zip(*(crop_with_surroundings(image, mask) for mask in masks), strict=True)
        tower = self._model.vision_model
        patches, head = tower(self._pixels(crops)).last_hidden_state, tower.head
        side = round(patches.shape[1] ** 0.5)
        shares = torch.cat([F.adaptive_avg_pool2d(torch.from_numpy(one).float()[None], side) for one in insides])
        bias = (shares.flatten(1) + _SURROUNDINGS).log().to(patches)
        pooled = head.attention(head.probe.expand(len(masks), -1, -1), patches, patches, key_padding_mask=bias)[0]
        return (pooled + head.mlp(head.layernorm(pooled)))[:, 0]

    def _pixels(self, crops: Sequence[Image.Image]) -> Tensor:
        return self._prepare(list(crops), return_tensors="pt").pixel_values.to(self._device, self._dtype)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float().cpu(), dim=1)
