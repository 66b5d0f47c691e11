"""Ply files: trained Gaussians in the layout of 3DGS, and plain points."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from plyfile import PlyData, PlyElement, PlyParseError
from torch import Tensor

from deixis.model.errors import DeixisError
from deixis.model.field.gaussians import Gaussians
from deixis.model.files import atomic

_HARMONIC = 0.28209479  # the spherical harmonic of degree 0
_PLACE, _RGB = ("x", "y", "z"), ("red", "green", "blue")
_SCALE, _ROTATION = ("scale_0", "scale_1", "scale_2"), ("rot_0", "rot_1", "rot_2", "rot_3")
_COLOUR = "f_dc_0", "f_dc_1", "f_dc_2"


def write_gaussians(path: Path, gaussians: Gaussians, scores: Mapping[str, Tensor]) -> None:
    """Each of `scores` [Gaussians] becomes one more property. Plain colours are added for point cloud tools."""
    groups = {
        _PLACE: gaussians.means,
        _COLOUR: (gaussians.colours - 0.5) / _HARMONIC,
        ("opacity",): gaussians.opacities.logit(1e-6)[:, None],
        _SCALE: gaussians.scales.log(),
        _ROTATION: gaussians.rotations,
        _RGB: (255 * gaussians.colours).round().byte(),
    } | {(name,): values.float()[:, None] for name, values in scores.items()}
    columns = {name: group[:, at].numpy() for names, group in groups.items() for at, name in enumerate(names)}
    vertices = np.rec.fromarrays(list(columns.values()), dtype=[(name, one.dtype) for name, one in columns.items()])
    with atomic(path) as draft:
        PlyData([PlyElement.describe(vertices, "vertex")], byte_order="<").write(str(draft))


def read_gaussians(path: Path) -> Gaussians:
    """Their colour is the part that does not depend on the direction of view."""
    groups = _read(path, [_PLACE, _SCALE, _ROTATION, ("opacity",), _COLOUR], "a trained 3DGS ply")
    means, scales, rotations, opacities, colours = groups
    lengths = rotations.norm(dim=1, keepdim=True)
    colours = (0.5 + _HARMONIC * colours).clamp(0, 1)
    gaussians = Gaussians(means, scales.exp(), rotations / lengths, opacities[:, 0].sigmoid(), colours)
    # Training leaves a few Gaussians that have diverged.
    sound = torch.stack([one.reshape(len(means), -1).isfinite().all(1) for one in vars(gaussians).values()]).all(0)
    if not sound.any():
        raise DeixisError(f"{path}: none of its Gaussians has finite values")
    return gaussians[sound]


def read_points(path: Path) -> Tensor:
    """[n, 3]."""
    (points,) = _read(path, [_PLACE], "a point cloud")
    return points[points.isfinite().all(1)]


def _read(path: Path, groups: Sequence[Sequence[str]], kind: str) -> list[Tensor]:
    """For each group of properties, [vertices, properties]."""
    try:
        vertices = PlyData.read(str(path))["vertex"].data
        if missing := [name for names in groups for name in names if name not in vertices.dtype.names]:
            raise ValueError(f"it has no property {missing[0]}")
        if not len(vertices):
            raise ValueError("it is empty")
        return [torch.from_numpy(np.stack([vertices[name] for name in names], 1, dtype="f4")) for names in groups]
    except KeyError:
        raise DeixisError(f"{path}: not {kind}: it has no vertices") from None
    except (PlyParseError, ValueError, TypeError, MemoryError, OSError) as error:
        raise DeixisError(f"{path}: not {kind}: {getattr(error, 'strerror', None) or error}") from None
