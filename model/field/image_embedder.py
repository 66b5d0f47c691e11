"""Pictures and queries as unit vectors in one space, by a SigLIP or CLIP model."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from deixis.model import hub
from deixis.model.devices import choose_device
from deixis.model.errors import DeixisError
from deixis.model.field.relevancy import Calibration

_BATCH = 16
_SHARE_OF_SCALE = 0.5  # of the model's own temperature
_OFFSET_LOGITS = 0.0


class ImageEmbedder:
    def __init__(self, source: str) -> None:
        self.source = source
        family = hub.load(transformers.AutoConfig, source).model_type
        if family not in ("siglip", "clip"):
            raise DeixisError(f"{source}: expected a SigLIP or CLIP model with both towers, not {family}")
        self._model = hub.load_model(transformers.AutoModel, source, torch.float32).to(choose_device())
        self._tokenizer = hub.load(transformers.AutoTokenizer, source)
        self._prepare = hub.load(transformers.AutoImageProcessor, source)

    @property
    def calibration(self) -> Calibration:
        sharpness = _SHARE_OF_SCALE * self._model.logit_scale.exp().item()
        return Calibration(sharpness=sharpness, offset=_OFFSET_LOGITS / sharpness)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """[texts, width] on the CPU. SigLIP was trained on lower case, padded to its full length."""
        length = self._model.config.text_config.max_position_embeddings
        tokens = self._tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            max_length=length,
            truncation=True,
            return_tensors="pt",
        )
        return self._unit(self._model.get_text_features, tokens["input_ids"])

    def pictures(self, images: Sequence[Image.Image]) -> Tensor:
        """[images, width] on the CPU."""
        return self._unit(self._model.get_image_features, self._prepare(list(images), return_tensors="pt").pixel_values)

    @torch.no_grad()
    def _unit(self, tower: Any, inputs: Tensor) -> Tensor:
        vectors = [tower(some.to(self._model.device)).pooler_output.cpu() for some in inputs.split(_BATCH)]
        return F.normalize(torch.cat(vectors), dim=1)
