"""Keys and values of every token so far, whatever its branch. A prefix is stored once."""

from dataclasses import fields

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.attention import Attend, attention_bias, few_queries_attention
from deixis.model.branches import Layout

_UNUSED = -1  # a group that no token belongs to


class KeyValueCache:
    """Its tensors stay where they are until it grows, so that a CUDA graph can hold their addresses."""

    def __init__(self, device: torch.device) -> None:
        self.capacity = 0
        self._labels = torch.zeros(len(fields(Layout)), 0, dtype=torch.long, device=device)  # by slot
        self._stores: dict[int, Tensor] = {}  # by layer: [2, kv heads, capacity, d]

    def grow(self, capacity: int) -> None:
        """The last slot is for tokens that only fill a step, so it is given up. The others keep their tokens."""
        self._labels[:, -1:] = _UNUSED
        # With zeros, since a masked NaN would still spread.
        more, self.capacity = capacity - self.capacity, capacity
        self._labels = F.pad(self._labels, (0, more), value=_UNUSED)
        for layer, store in self._stores.items():
            self._stores[layer] = F.pad(store, (0, 0, 0, more))

    def fill(self, layout: Layout, attend: Attend) -> Attend:
        """`attend`, which also leaves its keys and values here in place of all others."""
        self._labels[:, : len(layout)], self._labels[:, len(layout) :] = layout.stacked(), _UNUSED

        def storing(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if layer not in self._stores:
                self._stores[layer] = key.new_zeros(2, key.shape[1], self.capacity, key.shape[3])
            store = self._stores[layer]
            store[0, :, : len(layout)], store[1, :, : len(layout)] = key[0], value[0]
            return attend(layer, query, key, value, scale)

        return storing

    def extend(self, new: Layout, slots: Tensor, span: int, dtype: torch.dtype) -> Attend:
        """Attention for `new` tokens, which are stored at `slots`, over the first `span` slots."""
        self._labels.index_copy_(1, slots, new.stacked())
        biases = {
            1: attention_bias(new.mask(Layout(*self._labels[:, :span])), torch.float32 if slots.is_cuda else dtype)
        }

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._stores[layer]
            keys.index_copy_(1, slots, key[0])
            values.index_copy_(1, slots, value[0])
            if (sharing := query.shape[1] // len(keys)) not in biases:
                biases[sharing] = biases[1].repeat(sharing, 1)
            return few_queries_attention(query, keys[:, :span], values[:, :span], biases[sharing], scale)

        return attend
