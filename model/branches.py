"""Branches off a shared prefix: which token may attend to which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

PREFIX = 0


@dataclass(frozen=True)
class Layout:
    """Three labels, each [tokens]. A group is one prefix with its branches, and is contiguous in a row."""

    group: Tensor
    branch: Tensor  # PREFIX, or the branch's number from 1
    position: Tensor  # each branch continues from the end of its prefix

    @classmethod
    def of(cls, groups: Sequence[tuple[int, Sequence[int]]]) -> "Layout":
        """From each group's prefix length and branch lengths."""
        labels = []
        for group, (prefix, branches) in enumerate(groups):
            labels += [(group, PREFIX, position) for position in range(prefix)]
            for branch, length in enumerate(branches, start=1):
                labels += [(group, branch, prefix + offset) for offset in range(length)]
        return cls(*torch.tensor(labels).T.contiguous())

    def __len__(self) -> int:
        return len(self.group)

    def __getitem__(self, index: Tensor | slice) -> "Layout":
        return Layout(self.group[index], self.branch[index], self.position[index])

    def __add__(self, more: "Layout") -> "Layout":
        return Layout(*(torch.cat(pair) for pair in zip(vars(self).values(), vars(more).values(), strict=True)))

    def to(self, device: torch.device) -> "Layout":
        return Layout(*(labels.to(device) for labels in vars(self).values()))

    def advanced(self) -> "Layout":
        """The token that follows each of these in its branch."""
        return replace(self, position=self.position + 1)

    def group_lengths(self) -> list[int]:
        return torch.unique_consecutive(self.group, return_counts=True)[1].tolist()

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
