"""Attention over a branch layout, for any transformers decoder: three back ends."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AttentionInterface

from deixis.model.branches import Layout
from deixis.model.config import Attention
from deixis.model.devices import repays_compiling
from deixis.model.errors import DeixisError

IMPLEMENTATION = "deixis_branches"
_FLEX_BLOCK = 128
_CPU_PIECE, _GPU_PIECE = 128, 2048  # tokens of branches in one call of SDPA
# cuDNN's kernel would be planned anew for each length of row.
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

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


def plan_attention(layout: Layout, backend: Attention, dtype: torch.dtype, device: torch.device) -> Attend:
    """Build the masks for one row once; every layer then calls the result. `layout` is on the CPU."""
    if backend == "flash" and layout.is_plain():
        return _flash(layout, device)
    # FlexAttention must first be compiled, which only training repays, and anew for a row of one block.
    flex_pays = repays_compiling(device) and torch.is_grad_enabled() and len(layout) > _FLEX_BLOCK
    if backend == "flex" or (backend != "sdpa" and flex_pays):
        return _flex(layout, device)
    return _sdpa(layout, dtype, device)


def check_backend(backend: Attention, device: torch.device, dtype: torch.dtype) -> None:
    if backend not in ("auto", "sdpa", "flex", "flash"):
        raise DeixisError(f"attention is auto, sdpa, flex or flash, not {backend!r}")
    if backend in ("flex", "flash") and device.type != "cuda":
        raise DeixisError(f"attention={backend} needs a CUDA device; auto and sdpa run anywhere")
    if backend == "flash":
        if dtype != torch.bfloat16:
            raise DeixisError("attention=flash needs precision=bf16")
        import flash_attn  # noqa: F401


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    # Heads that share keys become a batch dimension over views of them: fused kernels refuse `enable_gqa` with a mask.
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (tensor[0, :, None].expand(-1, grouped.shape[1], -1, -1) for tensor in (key, value))
    return _fused(grouped, key, value, bias, scale).flatten(0, 1)[None]


def few_queries_attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
    """For a decoding step. Heads that share `keys` [kv heads, span, d] count as further queries, and so in `bias`."""
    folded = query.reshape(len(keys), -1, query.shape[3])
    if not query.is_cuda:
        return _fused(folded[None], keys[None], values[None], bias, scale).reshape(query.shape)
    # The fused kernel would leave most of a GPU idle. Scores stay in fp32, as they do there.
    scores = folded @ keys.mT if keys.dtype == torch.float32 else torch.bmm(folded, keys.mT, out_dtype=torch.float32)
    return (torch.add(bias, scores, alpha=scale).softmax(-1).to(values.dtype) @ values).reshape(query.shape)


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)


def _sdpa(layout: Layout, dtype: torch.dtype, device: torch.device) -> Attend:
    if device.type == "cpu":
        dtype = torch.float32  # the CPU kernel's backward pass is up to twice as slow in bf16
    # A call for each image, and for each run of its branches, keeps the cost linear in the length of a row.
    pieces, layout = layout.pieces(_CPU_PIECE if device.type == "cpu" else _GPU_PIECE), layout.to(device)
    lengths = [own.stop - own.start for _, own in pieces]
    biases = [
        attention_bias(torch.cat([layout[own].mask(layout[keys]) for keys in (prefix, own)], 1), dtype)
        for prefix, own in pieces
    ]

    def with_prefixes(whole: Tensor) -> Iterator[Tensor]:
        for (prefix, _), own in zip(pieces, whole.to(dtype).split(lengths, 2), strict=True):
            if prefix.start == prefix.stop:
                yield (first := own)
            else:
                yield torch.cat([first[:, :, : prefix.stop - prefix.start], own], 2)

    def attend(_layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        inputs = zip(query.to(dtype).split(lengths, 2), with_prefixes(key), with_prefixes(value), biases, strict=True)
        return torch.cat([_masked_attention(*piece, scale) for piece in inputs], 2).to(query.dtype)

    return attend


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _flex(layout: Layout, device: torch.device) -> Attend:
    tokens = len(layout)
    # The kernel evaluates the rule over whole blocks, past the last token.
    padded = Layout(*(F.pad(one.int(), (0, -tokens % _FLEX_BLOCK), value=-1) for one in vars(layout).values()))
    padded = padded.to(device)
    blocks = create_block_mask(lambda _b, _h, q, k: padded[q].sees(padded[k]), None, None, tokens, tokens, device)
    kernel: Any = _compiled_flex() if device.type == "cuda" else flex_attention

    def attend(_layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return kernel(query, key, value, block_mask=blocks, scale=scale, enable_gqa=True)

    return attend


def _flash(layout: Layout, device: torch.device) -> Attend:
    from flash_attn import flash_attn_varlen_func

    lengths = layout.group_lengths()
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    def attend(_layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        flat = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        attended = flash_attn_varlen_func(
            *flat, starts, starts, max(lengths), max(lengths), softmax_scale=scale, causal=True
        )
        return attended.transpose(0, 1)[None]

    return attend
