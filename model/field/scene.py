"""Posed photographs, with whatever geometry came with them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from deixis.model.field.view import View


@dataclass(frozen=True)
class Scene:
    views: list[View]
    points: Tensor = field(default_factory=lambda: torch.zeros(0, 3))  # [n, 3], sparse, in the world frame
    splat: Path | None = None  # a ply of trained Gaussians

    def __iter__(self) -> Iterator[View]:
        return iter(self.views)


def named_by_file(views: list[View]) -> list[View]:
    """Sorted, with names cut to the file's own. Rigs repeat those in a folder for each camera, and keep the folders."""
    if len({view.image_path.name for view in views}) == len(views):
        views = [replace(view, name=view.image_path.name) for view in views]
    return sorted(views, key=lambda view: view.name)
