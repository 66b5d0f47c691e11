"""Branches off a shared prefix: which token may attend to which."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

PREFIX = 0


@dataclass(frozen=True)
class Layout:
    """Four labels, each [tokens]. A group is one prefix with its branches, and is contiguous in a row."""

    group: Tensor
    branch: Tensor  # PREFIX, or the branch's number from 1
    position: Tensor  # each branch continues from the end of its prefix
    pictured: Tensor  # 1 if its group has an image

    @classmethod
    def of(cls, groups: Sequence[tuple[int, Sequence[int]]], pictured: Container[int] = ()) -> "Layout":
        """From each group's prefix length and branch lengths, and the indices of those that have an image."""
        runs = np.array(
            [
                (length, group, branch, prefix * bool(branch), group in pictured)
                for group, (prefix, branches) in enumerate(groups)
                for branch, length in enumerate([prefix, *branches], start=PREFIX)
            ]
        )
        lengths = runs[:, 0]
        labels = np.repeat(runs[:, 1:].T, lengths, 1)
        labels[2] += np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        return cls(*torch.from_numpy(np.ascontiguousarray(labels)))

    def __len__(self) -> int:
        return len(self.group)

    def __getitem__(self, index: Tensor | slice) -> "Layout":
        return Layout(self.group[index], self.branch[index], self.position[index], self.pictured[index])

    def stacked(self) -> Tensor:
        """[4, tokens], from which `Layout(*stacked)` makes it again."""
        return torch.stack(list(vars(self).values()))

    def to(self, device: torch.device) -> "Layout":
        return Layout(*(labels.to(device, non_blocking=True) for labels in vars(self).values()))

    def advanced(self) -> "Layout":
        """The token that follows each of these in its branch."""
        return replace(self, position=self.position + 1)

    def two_way(self, start: int, tokens: int) -> "Layout":
        """For masks alone: `tokens` positions from `start` count as one, so that those tokens all see each other."""
        inside = (self.position >= start) & (self.position < start + tokens)
        return replace(self, position=self.position.masked_fill(inside, start))

    def group_lengths(self) -> list[int]:
        return torch.unique_consecutive(self.group, return_counts=True)[1].tolist()

    def pieces(self, tokens: int) -> list[tuple[slice, slice]]:
        """The row cut between branches, after `tokens` of them or more. Each piece comes after the prefix that it
        sees besides itself. That is empty for a group's first piece, which holds the prefix."""
        pieces: list[tuple[slice, slice]] = []
        at, held, current = 0, 0, None
        for (group, branch), run in groupby(zip(self.group.tolist(), self.branch.tolist(), strict=True)):
            length = len(list(run))
            if group != current:
                current, prefix, held = group, slice(at, at + length * (branch == PREFIX)), 0
                pieces.append((slice(0, 0), slice(at, at)))
            elif held >= tokens:
                pieces.append((prefix, slice(at, at)))
                held = 0
            at, held = at + length, held + length * (branch != PREFIX)
            pieces[-1] = pieces[-1][0], slice(pieces[-1][1].start, at)
        return pieces

    def is_plain(self) -> bool:
        """Whether each group is one ordinary causal sequence."""
        return bool(self.branch.max() <= 1)

    def sees(self, keys: "Layout") -> Tensor:
        """Element by element, whether these tokens attend to `keys`. The only statement of that rule."""
        on_path = (keys.branch == PREFIX) | (keys.branch == self.branch)
        return (keys.group == self.group) & on_path & (keys.position <= self.position)

    def mask(self, keys: "Layout") -> Tensor:
        """bool [these tokens, keys]."""
        return Layout(*(labels[:, None] for labels in vars(self).values())).sees(keys)
