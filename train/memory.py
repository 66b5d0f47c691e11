"""Fitting a GPU's memory: how long a row may be, and how many of the language model's blocks are recomputed."""

import math

import torch

from deixis.model.network import GroundedNetwork

DEFAULT_ROW, _SHORTEST_ROW, _LONGEST_ROW = 4096, 2048, 16384
_IMAGES_A_ROW = 28  # for what the encoders and heads need, which grows with images and not with tokens
# The rest is for what the estimate leaves out: the encoders, SAM, the heads, and gaps between allocations.
_USABLE_SHARE = 0.8
_BYTES_A_LOGIT = 12  # in bf16 and fp32, and their gradients


def choose_row_tokens(network: GroundedNetwork, free_bytes: float, with_heads: bool) -> int:
    """The longest row that needs nothing recomputed. A GPU waits for Python in each pass, so fewer are faster."""
    images = _IMAGES_A_ROW // (2 if with_heads else 1)
    longest = min(_LONGEST_ROW, max(DEFAULT_ROW, images * network.codec.image_tokens))
    lengths = range(longest, _SHORTEST_ROW, -256)
    return next((n for n in lengths if not blocks_to_recompute(network, n, n // 3, free_bytes)), _SHORTEST_ROW)


def blocks_to_recompute(network: GroundedNetwork, tokens: int, labels: int, free_bytes: float) -> int:
    """For a row of `tokens`, of which `labels` are answers."""
    config, decoder, size = network.language.config, network.decoder, network.dtype.itemsize
    width, inner = config.hidden_size, getattr(config, "intermediate_size", 4 * config.hidden_size)
    # Compiled blocks keep only what their matrix products read.
    kept = tokens * size * (8 * width + 3 * inner if decoder.compiles else 16 * width + 5 * inner)
    inputs = tokens * size * width
    # Two more blocks' worth: the one being recomputed, and its gradients.
    needed = (decoder.depth + 2) * kept + labels * config.vocab_size * _BYTES_A_LOGIT
    return min(decoder.depth, max(0, math.ceil((needed - _USABLE_SHARE * free_bytes) / (kept - inputs))))


def free_gpu_bytes(device: torch.device) -> int:
    """With what torch holds but does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
