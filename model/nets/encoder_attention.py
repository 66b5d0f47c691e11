"""Attention for frozen image encoders. On a CPU in bf16, two plain products are twice as fast as the fused kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_IMPLEMENTATION = "deixis_encoder"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if query.requires_grad or attention_mask is not None or not (query.is_cpu and query.dtype == torch.bfloat16):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return (((query * scale) @ key.mT).softmax(-1) @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attend)


def use_plain_attention(encoder: nn.Module) -> None:
    """Its patches must all see each other."""
    for module in encoder.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = _IMPLEMENTATION  # type: ignore[union-attr]
