"""The language model's side of decoding: read a row, then take one token in each of its branches at a time."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from deixis.model.attention import plan_attention
from deixis.model.branches import Layout
from deixis.model.config import Attention
from deixis.model.kv_cache import KeyValueCache
from deixis.model.network import GroundedNetwork

if TYPE_CHECKING:
    from deixis.model.nets.recognizer import RecognizerNetwork

Network = TypeVar("Network", bound="GroundedNetwork | RecognizerNetwork")
_SPAN_STEP = 256  # a graph attends over a multiple of this many slots


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    states: Tensor


class Stepper(Generic[Network]):
    """On CUDA a step of a frozen network is one graph, since launching its kernels takes longer than running them.

    The cache and the graphs last from one row to the next. Hold `lock` from `start` to the last `step`.
    """

    def __init__(self, network: Network, attention: Attention) -> None:
        self.network, self.attention, self.lock = network, attention, threading.Lock()
        self._cache, self._used = KeyValueCache(network.device), 0
        self._graphs: dict[tuple[int, int], _Graph] = {}  # by the number of branches and the span

    def start(self, embeddings: Tensor, layout: Layout, slots: Tensor, masked_as: Layout | None = None) -> Tensor:
        """The states at `slots` of a new row. Its tokens see each other as `masked_as` says, if that is given."""
        network, self._used = self.network, len(layout)
        self._reserve(self._used)
        attend = plan_attention(masked_as or layout, self.attention, network.dtype, network.device)
        return network.states(embeddings, layout, self._cache.fill(layout.to(network.device), attend), slots)

    def step(self, ids: Tensor, layout: Layout) -> Tensor:
        """The states [branches, width] after one more token in each. `ids` and `layout` are on the CPU."""
        slots = torch.arange(self._used, self._used + len(ids))
        self._used += len(ids)
        self._reserve(self._used)
        inputs, network = torch.cat([ids[None], slots[None], layout.stacked()]), self.network
        if not self._uses_graphs:
            return self._run(inputs.to(network.device), self._used)

        # Copies of the first branch fill the graph's width. They write to the last slot, which nothing reads.
        shape = 1 << (len(ids) - 1).bit_length(), _round_up(self._used)
        filler = inputs[:, :1].repeat(1, shape[0] - len(ids))
        filler[1] = self._cache.capacity - 1
        inputs = torch.cat([inputs, filler], 1)
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(inputs.to(network.device), shape[1])
        graph = self._graphs[shape]
        graph.inputs.copy_(inputs)
        graph.graph.replay()
        return graph.states[: len(ids)].clone()

    def _run(self, inputs: Tensor, span: int) -> Tensor:
        ids, slots, *labels = inputs
        network, layout = self.network, Layout(*labels)
        return network.states(network.embed_ids(ids), layout, self._cache.extend(layout, slots, span, network.dtype))

    def _capture(self, inputs: Tensor, span: int) -> _Graph:
        graph, pool = torch.cuda.CUDAGraph(), next((earlier.graph.pool() for earlier in self._graphs.values()), None)
        with torch.cuda.device(inputs.device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._run(inputs, span)  # libraries set themselves up in a stream's first call, which no graph can hold
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                states = self._run(inputs, span)
        return _Graph(graph, inputs, states)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.network.device)

    @property
    def _uses_graphs(self) -> bool:
        return self.network.is_frozen and self.network.device.type == "cuda" and self.network.decoder.can_be_graphed

    def _reserve(self, slots: int) -> None:
        if _round_up(slots) >= self._cache.capacity:
            self._graphs.clear()
            self._cache.grow(_round_up(slots + slots // 2) + _SPAN_STEP)


def _round_up(slots: int) -> int:
    return -(-slots // _SPAN_STEP) * _SPAN_STEP
