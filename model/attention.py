"""Attention over a branch layout, for any transformers decoder: three back ends and a key-value cache."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AttentionInterface

from deixis.model.branches import Layout
from deixis.model.config import Attention
from deixis.model.errors import DeixisError

IMPLEMENTATION = "deixis_branches"
_FLEX_BLOCK = 128

# (layer, query [1, heads, tokens, d], key and value [1, kv heads, tokens, d], scale) -> [1, heads, tokens, d]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap"):
        raise DeixisError("language models that cap their attention logits are not supported")
    layer: Any = module.layer_idx
    return attend(layer, query, key, value, options["scaling"]).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def plan_attention(layout: Layout, backend: Attention, dtype: torch.dtype) -> Attend:
    """Build the masks for one row once; every layer then calls the result."""
    if backend == "flash" and layout.is_plain():
        return _flash(layout)
    if backend == "flex" or (backend != "sdpa" and layout.group.is_cuda and _flex_runs_here()):
        return _flex(layout)
    return _sdpa(layout, dtype)


def check_backend(backend: Attention, device: torch.device, dtype: torch.dtype) -> None:
    if backend not in ("auto", "sdpa", "flex", "flash"):
        raise DeixisError(f"attention is auto, sdpa, flex or flash, not {backend!r}")
    if backend in ("flex", "flash") and device.type != "cuda":
        raise DeixisError(f"attention={backend} needs a CUDA device; auto and sdpa run anywhere")
    if backend == "flash":
        if dtype != torch.bfloat16:
            raise DeixisError("attention=flash needs precision=bf16")
        import flash_attn  # noqa: F401


def _flex_runs_here() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)


def _bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    # Heads that share keys become a batch dimension over views of them: fused kernels refuse `enable_gqa` with a mask.
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (tensor[0, :, None].expand(-1, grouped.shape[1], -1, -1) for tensor in (key, value))
    return F.scaled_dot_product_attention(grouped, key, value, bias, scale=scale).flatten(0, 1)[None]


def _sdpa(layout: Layout, dtype: torch.dtype) -> Attend:
    if layout.group.is_cpu:
        dtype = torch.float32  # the CPU kernel's backward pass is up to twice as slow in bf16
    # One call for each group keeps the cost linear in the number of images of a row.
    lengths = layout.group_lengths()
    groups = [layout[end - length : end] for length, end in zip(lengths, accumulate(lengths), strict=True)]
    biases = [_bias(group.mask(group), dtype) for group in groups]

    def attend(_layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        queries, keys, values = (tensor.to(dtype).split(lengths, 2) for tensor in (query, key, value))
        pieces = zip(queries, keys, values, biases, strict=True)
        return torch.cat([_masked_attention(*piece, scale) for piece in pieces], 2).to(query.dtype)

    return attend


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def _flex(layout: Layout) -> Attend:
    tokens, device = len(layout), layout.group.device
    # The kernel evaluates the rule over whole blocks, past the last token.
    padded = Layout(*(F.pad(labels, (0, -tokens % _FLEX_BLOCK), value=-1) for labels in vars(layout).values()))
    blocks = create_block_mask(lambda _b, _h, q, k: padded[q].sees(padded[k]), None, None, tokens, tokens, device)
    kernel: Any = _compiled(flex_attention) if device.type == "cuda" else flex_attention

    def attend(_layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return kernel(query, key, value, block_mask=blocks, scale=scale, enable_gqa=True)

    return attend


def _flash(layout: Layout) -> Attend:
    from flash_attn import flash_attn_varlen_func

    lengths = layout.group_lengths()
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=layout.group.device)

    def attend(_layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        flat = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        attended = flash_attn_varlen_func(
            *flat, starts, starts, max(lengths), max(lengths), softmax_scale=scale, causal=True
        )
        return attended.transpose(0, 1)[None]

    return attend


class KeyValueCache:
    """Keys and values of every token so far, whatever its branch. A prefix is stored once."""

    def __init__(self, backend: Attention, dtype: torch.dtype) -> None:
        self._backend, self._dtype = backend, dtype
        self._layout: Layout | None = None
        self._stores: dict[int, Tensor] = {}  # by layer: [2, kv heads, capacity, d]

    def extend(self, new: Layout) -> Attend:
        """Attention for `new` tokens over themselves and the cache, which then holds them too."""
        start = 0 if self._layout is None else len(self._layout)
        self._layout = new if self._layout is None else self._layout + new
        end = len(self._layout)
        prefill = None if start else plan_attention(new, self._backend, self._dtype)
        bias = _bias(new.mask(self._layout), self._dtype) if start else torch.empty(0)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            store = self._reserve(layer, key, end)
            store[0, :, start:end], store[1, :, start:end] = key[0], value[0]
            if prefill:
                return prefill(layer, query, key, value, scale)
            return _masked_attention(query, store[:1, :, :end], store[1:, :, :end], bias, scale)

        return attend

    def _reserve(self, layer: int, key: Tensor, tokens: int) -> Tensor:
        old = self._stores.get(layer)
        if old is None or old.shape[2] < tokens:
            self._stores[layer] = key.new_empty(2, key.shape[1], tokens + tokens // 2, key.shape[3])
            if old is not None:
                self._stores[layer][:, :, : old.shape[2]] = old
        return self._stores[layer]
