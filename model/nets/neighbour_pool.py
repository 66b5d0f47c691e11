"""The sampler's pooling over neighbours as Triton kernels, which never store a value for each pair."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _normalised(
    points: tl.tensor, neighbour: tl.tensor, own: tl.tensor, columns: tl.tensor, width: tl.constexpr, eps: tl.constexpr
) -> tuple:
    inside = columns < width
    summed = tl.load(points + neighbour * width + columns, inside, 0.0).to(tl.float32) + own
    active = tl.maximum(summed, 0.0)
    centred = tl.where(inside, active - tl.sum(active) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + eps)
    return centred * scale, scale, summed > 0


@triton.jit
def _forward(
    points: tl.tensor,
    centres: tl.tensor,
    neighbours: tl.tensor,
    signs: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    centre, columns = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    at, inside = centre * width + columns, columns < width
    own, sign = tl.load(centres + at, inside, 0.0).to(tl.float32), tl.load(signs + columns, inside, 0.0)
    best, winner = tl.full([padded], float("-inf"), tl.float32), tl.zeros([padded], tl.int32)
    for index in range(count):
        normal, _, _ = _normalised(points, tl.load(neighbours + centre * count + index), own, columns, width, eps)
        winner = tl.where(normal * sign > best, index, winner)
        best = tl.maximum(best, normal * sign, tl.PropagateNan.ALL)
    tl.store(peaks + at, best * sign, inside)
    tl.store(winners + at, winner, inside)


@triton.jit
def _backward(
    points: tl.tensor,
    centres: tl.tensor,
    neighbours: tl.tensor,
    winners: tl.tensor,
    gradients: tl.tensor,
    for_points: tl.tensor,
    for_centres: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    centre, columns = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    at, inside = centre * width + columns, columns < width
    own, winner = tl.load(centres + at, inside, 0.0).to(tl.float32), tl.load(winners + at, inside, -1)
    gradient, total = tl.load(gradients + at, inside, 0.0).to(tl.float32), tl.zeros([padded], tl.float32)
    for index in range(count):
        neighbour = tl.load(neighbours + centre * count + index)
        normal, scale, is_active = _normalised(points, neighbour, own, columns, width, eps)
        won = tl.where(winner == index, gradient, 0.0)
        share = tl.where(is_active, (won - (tl.sum(won) + normal * tl.sum(won * normal)) / width) * scale, 0.0)
        total += share
        tl.atomic_add(for_points + neighbour * width + columns, share, inside, sem="relaxed")
    tl.store(for_centres + at, total, inside)


class _Peaks(torch.autograd.Function):
    """For each centre and channel, the largest normalised value where `signs` is 1, and the smallest where it is -1."""

    @staticmethod
    def forward(context: Any, points: Tensor, centres: Tensor, neighbours: Tensor, signs: Tensor, eps: float) -> Tensor:
        peaks, winners = torch.empty_like(centres), torch.empty_like(centres, dtype=torch.int16)
        context.sizes = neighbours.shape[1], centres.shape[1], triton.next_power_of_2(centres.shape[1]), eps
        _forward[(len(centres),)](points, centres, neighbours, signs, peaks, winners, *context.sizes)
        context.save_for_backward(points, centres, neighbours, winners)
        return peaks

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        points, centres, *_ = saved = context.saved_tensors
        for_points, for_centres = torch.zeros_like(points, dtype=torch.float32), torch.empty_like(centres)
        _backward[(len(centres),)](*saved, gradients[0].contiguous(), for_points, for_centres, *context.sizes)
        return for_points.to(points.dtype), for_centres, None, None, None


def pool_neighbours(points: Tensor, centres: Tensor, neighbours: Tensor, norm: torch.nn.LayerNorm) -> Tensor:
    """The maximum of `norm(relu(point + centre))` over each centre's `neighbours` [centres, count] of `points`."""
    signs = torch.where(norm.weight < 0, -1.0, 1.0)
    peaks = _Peaks.apply(points.contiguous(), centres.contiguous(), neighbours.contiguous(), signs, norm.eps)
    return torch.addcmul(norm.bias, peaks, norm.weight)
