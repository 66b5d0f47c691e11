"""Gradient steps through the renderer, which sharpen what lifting blurs at a region's edge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from deixis.model.field.gaussians import MIN_COVER


@dataclass(frozen=True)
class Supervision:
    """One view's masks as a linear function of the field's weights. Only pixels that some weight reaches are kept."""

    blend: sparse.csr_array  # [pixels of masks, Gaussians * few]
    cover: np.ndarray  # [pixels of masks]
    wanted: np.ndarray  # likewise: 1 inside the mask, and less where the renderer would give less

    @classmethod
    def of(
        cls, blend: sparse.csr_array, regions: Sequence[int], masks: np.ndarray, members: Tensor, weights: Tensor
    ) -> "Supervision":
        """`blend` is [Gaussians, pixels]. `masks` is bool [regions, pixels], and shows each of `regions`."""
        entries, few = blend.tocoo(), members.shape[1]
        mask_of = np.full(max(int(members.max()), *regions) + 1, -1)
        mask_of[list(regions)] = np.arange(len(regions))
        shown = np.where(weights.numpy() > 0, mask_of[members.numpy()], -1)[entries.row]
        entry, slot = np.nonzero(shown >= 0)
        reached, rows = np.unique(shown[entry, slot] * blend.shape[1] + entries.col[entry], return_inverse=True)
        matrix = entries.data[entry], (rows, entries.row[entry].astype(np.int64) * few + slot)
        cover = blend.sum(0)[reached % blend.shape[1]]
        return cls(
            sparse.csr_array(matrix, shape=(len(reached), weights.numel())),
            cover.clip(MIN_COVER),
            masks.ravel()[reached] * cover / cover.clip(MIN_COVER),
        )

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """Of half the squared difference between drawn regions and masks, with each pixel counted by its cover."""
        return self.blend.T @ (self.blend @ weights / self.cover - self.wanted)


def refine(weights: Tensor, views: Sequence[Supervision], steps: int) -> Tensor:
    """Each weight's rate is one over its total blend weight. With that no step can overshoot, so none is tuned."""
    totals, values = np.maximum(sum(view.blend.sum(0) for view in views), 1e-6), weights.numpy().ravel()
    for _ in range(steps):
        values = (values - sum(view.gradient(values) for view in views) / totals).clip(0, 1)
    return torch.from_numpy(values).float().view(weights.shape)
