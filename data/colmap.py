"""COLMAP models, binary or text: reading one, and making one for a folder of photographs."""

import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap
import torch

from deixis.data.images import read_header
from deixis.data.scene_photographs import PhotographFolder, require_sound
from deixis.model.errors import DeixisError, blame
from deixis.model.field.camera import Camera
from deixis.model.field.scene import Scene, named_by_file

_LENSES = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_POSING_SIDE, _POSING_FEATURES = 1600, 4096
_ALL_PAIRS_UP_TO = 100  # photographs; more are taken to be in the order in which they were shot


def read_colmap(model: Path, images: Path) -> Scene:
    """`model` holds `cameras`, `images` and `points3D`."""
    _require_whole(model)
    with _colmap_errors(f"{model}: not a sound COLMAP model"):
        reconstruction = pycolmap.Reconstruction(model)
    photographs, views = PhotographFolder(images), []
    for image in reconstruction.images.values():
        if image.has_pose:
            with blame(f"{model}: image {image.name}"):
                camera = _camera(image.camera, image.cam_from_world().matrix())
                views.append(photographs.view(image.name, camera))
    if not views:
        raise DeixisError(f"{model}: it holds no posed image")
    points = torch.from_numpy(np.array([point.xyz for point in reconstruction.points3D.values()], np.float32))
    points = points.view(-1, 3)
    return Scene(named_by_file(views), points[points.isfinite().all(1)])


def pose_photographs(folder: Path, photographs: list[Path], model: Path) -> None:
    """Write into `model` the largest set of `photographs`, which lie in `folder`, that COLMAP can join."""
    for path in photographs:
        read_header(path)
    names, threads = [path.relative_to(folder).as_posix() for path in photographs], torch.get_num_threads()
    extraction = pycolmap.FeatureExtractionOptions(max_image_size=_POSING_SIDE, num_threads=threads)
    extraction.sift.max_num_features = _POSING_FEATURES
    match: Any = pycolmap.match_exhaustive if len(names) <= _ALL_PAIRS_UP_TO else pycolmap.match_sequential
    mapping = pycolmap.IncrementalPipelineOptions(num_threads=threads, random_seed=0, extract_colors=False)
    with tempfile.TemporaryDirectory(dir=model) as scratch, _colmap_errors(f"{folder}: COLMAP failed"):
        database = Path(scratch) / "features.db"
        pycolmap.extract_features(database, folder, names, extraction_options=extraction)
        match(database, pycolmap.FeatureMatchingOptions(num_threads=threads))
        found = pycolmap.incremental_mapping(database, folder, scratch, mapping)
    if not found:
        raise DeixisError(
            f"{folder}: COLMAP could not pose these {len(names)} photographs. "
            "They must be sharp, overlap widely, and be taken from different places"
        )
    max(found.values(), key=lambda one: one.num_reg_images()).write(model)


def _camera(stored: Any, world_to_camera: np.ndarray) -> Camera:
    values = dict(zip(stored.params_info.split(", "), stored.params.tolist(), strict=True))
    if stored.model_name not in _LENSES or any(values.get(name) for name in ("k4", "k5", "k6")):
        raise DeixisError(f"its {stored.model_name} lens is not supported; run `colmap image_undistorter` first")
    values.setdefault("k1", values.get("k", 0))
    lens = tuple(values.get(name, 0) for name in ("k1", "k2", "p1", "p2", "k3"))
    focal, matrix = (stored.focal_length_x, stored.focal_length_y), np.vstack([world_to_camera, [0, 0, 0, 1]])
    return require_sound(Camera(stored.width, stored.height, *focal, values["cx"], values["cy"], matrix, lens))


@contextmanager
def _colmap_errors(what: str) -> Iterator[None]:
    """One message in place of COLMAP's exceptions and its log."""
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        yield
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        cause = re.sub(r"^\[\S+\] ", "", " ".join(str(error).split()))
        raise DeixisError(f"{what}: {cause:.200}") from None
    finally:
        pycolmap.logging.minloglevel = level


def _require_whole(model: Path) -> None:
    """COLMAP reads on past the end of a binary file, and then asks for any amount of memory."""
    for name, skip in (("cameras", _past_camera), ("images", _past_image), ("points3D", _past_point)):
        if (path := model / f"{name}.bin").exists():
            content, at = path.read_bytes(), 8
            try:
                for _ in range(_count(content, 0)):
                    at = skip(content, at)
            except (struct.error, ValueError, OverflowError):
                at = -1
            if at != len(content):
                raise DeixisError(f"{path}: the file is cut short or damaged")


def _count(content: bytes, at: int) -> int:
    return struct.unpack_from("<Q", content, at)[0]


def _past_camera(content: bytes, at: int) -> int:
    lens = pycolmap.CameraModelId(struct.unpack_from("<i", content, at + 4)[0])
    return at + 24 + 8 * len(pycolmap.Camera.create_from_model_id(0, lens, 1.0, 1, 1).params)


def _past_image(content: bytes, at: int) -> int:
    at = content.index(b"\0", at + 64) + 1  # the name's end
    return at + 8 + 24 * _count(content, at)


def _past_point(content: bytes, at: int) -> int:
    return at + 51 + 8 * _count(content, at + 43)
