"""The region sampler at Ferret's sizes, forward and backward, beside its gather-first reference."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deixis.model import Region
from deixis.model.config import SamplerSettings
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.nets.sampler import RegionSampler
from deixis.model.row import region_geometry
from deixis.scripts.bench.setup import Setup, require_agreement, timed

_GRID, _WIDTH, _LANGUAGE_WIDTH, _REGIONS_PER_IMAGE = 24, 1024, 4096, 4
_TOLERANCE = 0.01


def bench_sampler(setup: Setup) -> dict[str, Any]:
    """Choosing points and neighbours is left out on both sides: the data loader does it."""
    device, count = choose_device(), setup.regions or (64 if setup.on_gpu else 8)
    dtype, settings = choose_dtype(setup.precision, device), SamplerSettings(width=_WIDTH)
    torch.manual_seed(0)
    sampler = RegionSampler(_WIDTH, _LANGUAGE_WIDTH, settings).to(device)
    regions = [Region.box(*box) for box in setup.random_boxes(count, np.random.default_rng(0))]
    geometry = region_geometry(regions, [setup.size] * count, settings).to(device)
    images = torch.arange(count, device=device) // _REGIONS_PER_IMAGE
    dense = torch.randn(int(images[-1]) + 1, _GRID, _GRID, _WIDTH, device=device)
    upstream = torch.randn(count, _LANGUAGE_WIDTH, device=device)

    def both_passes(reference: bool) -> list[Tensor]:
        tokens = sampler(dense, images, geometry, reference)
        return [tokens.detach(), *torch.autograd.grad(tokens, list(sampler.parameters()), upstream)]

    # In fp32, since rounding changes which neighbour is the largest, and with it the gradients.
    pairs = zip(both_passes(False), both_passes(True), strict=True)
    apart = max(float((fast - plain).norm() / plain.norm()) for fast, plain in pairs)
    agreement = require_agreement("the largest relative error of the output or a gradient", apart, _TOLERANCE)
    sampler, dense, upstream = sampler.to(dtype), dense.to(dtype), upstream.to(dtype)

    def measure(reference: bool) -> dict[str, float]:
        both_passes(reference)
        if not setup.on_gpu:
            return {"seconds": timed(lambda: both_passes(reference), setup.steps)[0]}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        seconds, _ = timed(lambda: len(both_passes(reference)), 10 * setup.steps)
        return {"seconds": seconds, "peak_memory_gb": (torch.cuda.max_memory_allocated() - before) / 1e9}

    ours, plain = measure(False), measure(True)
    memory = {"memory_ratio": plain["peak_memory_gb"] / ours["peak_memory_gb"]} if setup.on_gpu else {}
    return {
        "ratio": plain["seconds"] / ours["seconds"],
        **memory,
        "deixis": ours,
        "baseline": plain,
        "workload": {"regions": count, "precision": str(dtype)[6:]},
        "agreement": agreement,
    }
