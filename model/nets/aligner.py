"""SigLIP's text encoder, and the map that takes a SigLIP tower's patches into the same space. Both stay frozen."""

from functools import lru_cache

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from deixis.model import hub
from deixis.model.devices import like_weights
from deixis.model.errors import DeixisError

_REMEMBERED_PHRASES = 32_768


class Aligner(nn.Module):
    """A VLM's tower that began as SigLIP still fits SigLIP's pooling layer, so no second image model has to run."""

    def __init__(self, source: str, tower_width: int, dtype: torch.dtype) -> None:
        super().__init__()
        config = hub.load(transformers.AutoConfig, source)
        if config.model_type != "siglip" or config.vision_config.hidden_size != tower_width:
            raise DeixisError(f"{source}: model.text_encoder is the SigLIP model that the backbone's tower began as")
        model = hub.load_model(transformers.AutoModel, source, dtype)
        self.tokenizer, self.text = hub.load(transformers.AutoTokenizer, source), model.text_model
        self.width: int = tower_width
        # What the pooling layer's attention gives when it looks at one patch alone.
        pooling = model.vision_model.head.attention
        weight, bias = (one.detach().float().chunk(3)[2] for one in (pooling.in_proj_weight, pooling.in_proj_bias))
        out_weight, out_bias = (one.detach().float() for one in pooling.out_proj.parameters())
        self.patch_map = nn.Linear(tower_width, tower_width)
        self.patch_map.load_state_dict({"weight": out_weight @ weight, "bias": out_weight @ bias + out_bias})
        self.patch_map.to(dtype)
        self._phrase = lru_cache(_REMEMBERED_PHRASES)(self._embed)

    @torch.no_grad()
    def patches(self, tower: Tensor) -> Tensor:
        """[..., the tower's width] to unit vectors [..., width]."""
        return F.normalize(self.patch_map(like_weights(tower, self.text)), dim=-1)

    def phrases(self, texts: list[str]) -> Tensor:
        """Unit vectors [texts, width]."""
        return torch.stack([self._phrase(text) for text in texts])

    @torch.no_grad()
    def _embed(self, text: str) -> Tensor:
        # One at a time, so that the rounding does not depend on what else was asked. SigLIP was trained with padding.
        length = self.text.config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True, "split_special_tokens": True}
        ids = self.tokenizer([text], return_tensors="pt", **options)["input_ids"]
        return F.normalize(self.text(ids.to(next(self.text.parameters()).device)).pooler_output[0].float(), dim=-1)
