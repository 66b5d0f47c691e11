"""What a training log says about speed: rates, waiting, memory, and how much of a GPU's arithmetic is used."""

import resource
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from deixis.model.network import GroundedNetwork

_PROBE_SIDE, _PROBE_RUNS = 4096, 10


class Speedometer:
    """Made before DeepSpeed shards the weights. Call `start`, `loaded` and `finish` around each step."""

    def __init__(self, network: Any, ranks: int) -> None:
        self._device, self._ranks = network.device, ranks
        self._began = self._loaded = time.perf_counter()
        self._peak: float | None = None
        if isinstance(network, GroundedNetwork):
            self._count_work(network)

    def _count_work(self, network: GroundedNetwork) -> None:
        # A weight costs two operations a token in each pass: forward, back to the inputs and, if it trains, to itself.
        self._per_token = sum((4 + 2 * one.requires_grad) * one.numel() for one in _linear_weights(network.language))
        self._per_label = (4 + 2 * network.output.weight.requires_grad) * network.output.weight.numel()
        tower = sum((2 + 4 * one.requires_grad) * one.numel() for one in _linear_weights(network.tower))
        self._per_image = tower * network.tower.grid**2
        self._peak = _peak_rate(self._device, network.dtype) if self._device.type == "cuda" else None

    def start(self) -> None:
        self._began = time.perf_counter()

    def loaded(self) -> None:
        self._loaded = time.perf_counter()

    def finish(self, samples: int, counts: Mapping[str, float]) -> dict[str, float]:
        """`counts` are the step's, over all ranks."""
        seconds = time.perf_counter() - self._began
        speed = {
            "samples_per_second": samples / seconds,
            "tokens_per_second": counts["tokens"] / seconds,
            "data_wait": (self._loaded - self._began) / seconds,
            "peak_memory_gb": peak_memory(self._device) / 1e9,
        }
        if self._peak:
            work = self._per_token * counts["tokens"] + self._per_label * counts["labels"]
            rate = (work + self._per_image * counts["encoded_images"]) / seconds / self._ranks
            speed |= {"teraflops": rate / 1e12, "utilisation": rate / self._peak}
        return speed


def peak_memory(device: torch.device) -> int:
    """In bytes: of the GPU's tensors, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _linear_weights(module: nn.Module) -> Iterable[torch.Tensor]:
    return (one.weight for one in module.modules() if isinstance(one, nn.Linear))


def _peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product. Measured, so that it is known for every card."""
    # Not random numbers, which would move the seeded generator; not zeros, which run faster than real data.
    square = torch.arange(_PROBE_SIDE**2, device=device).sin().view(_PROBE_SIDE, -1).to(dtype)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_PROBE_RUNS + 1)]
    for mark in marks:
        torch.mm(square, square)
        mark.record()
    marks[-1].synchronize()
    return 2 * _PROBE_SIDE**3 / min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000
