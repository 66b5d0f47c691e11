"""Where answers come from: a field, or the files of another method."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
from PIL import Image

from deixis.model.errors import DeixisError, blame
from deixis.model.field.camera import Camera
from deixis.model.field.language_field import LanguageField
from deixis.model.image import Size, load_mask

_SILHOUETTE = 0.7  # the opacity from which selected Gaussians cover a pixel
_DISPLAY_CUT = 0.5  # the relevancy under which LERF and LangSplat show nothing
_UNSAFE = set('/\\:*?"<>|%')


@dataclass(frozen=True)
class Drawn:
    """One query in one frame. A method need give only one of the first two."""

    relevancy: np.ndarray | None  # float32 [levels, height, width]
    selection: np.ndarray | None  # bool [height, width]: what was selected in 3D
    mask: np.ndarray | None = None  # bool [height, width]: a field's own
    matched: bool | None = None  # whether a field has a match anywhere, in this frame or not

    @property
    def claims_something(self) -> bool:
        if self.matched is not None:
            return self.matched
        if self.selection is not None:
            return bool(self.selection.any())
        return self.relevancy is not None and bool(self.relevancy.max() > _DISPLAY_CUT)


Draw = Callable[[str, Size, str], Drawn]  # frame, its size, query


def find_view(field: LanguageField, frame: str) -> str:
    """The field's view of a labelled frame, whose extension may differ."""
    alike = [name for name in field.cameras if Path(name).stem.lower() == Path(frame).stem.lower()]
    if frame not in field.cameras and len(alike) != 1:
        raise DeixisError(f"the field has no view {frame!r}; its first is {next(iter(field.cameras))!r}")
    return frame if frame in field.cameras else alike[0]


def from_field(field: LanguageField) -> Draw:
    def draw(frame: str, size: Size, text: str) -> Drawn:
        camera = _at_size(field.cameras[find_view(field, frame)], size, frame)
        drawn, selection = field.render(text, camera), field.silhouette(text, camera) > _SILHOUETTE
        return Drawn(drawn.relevancy[None], selection, drawn.mask, bool(field.query(text)))

    return draw


def from_files(folder: Path) -> Draw:
    """`FRAME/QUERY.npy` is relevancy, and `FRAME/QUERY.png` a selection. Either kind is there for all or for none."""
    has_maps, has_selections = (any(folder.glob(f"*/*{suffix}")) for suffix in (".npy", ".png"))
    if not (has_maps or has_selections):
        raise DeixisError(f"{folder}: it holds neither FRAME/QUERY.npy nor FRAME/QUERY.png files")

    def draw(frame: str, size: Size, text: str) -> Drawn:
        maps, picture = _paths(folder, frame, text)
        drawn = Drawn(_read_maps(maps) if has_maps else None, load_mask(picture) if has_selections else None)
        for path, array in ((maps, drawn.relevancy), (picture, drawn.selection)):
            if array is not None and array.shape[-2:] != size[::-1]:
                raise DeixisError(
                    f"{path}: its shape is {array.shape}, but the frame is {size[1]} high, {size[0]} wide"
                )
        return drawn

    return draw


def also_to_files(draw: Draw, folder: Path) -> Draw:
    """Write each answer as `from_files` reads it."""

    def draw_and_write(frame: str, size: Size, text: str) -> Drawn:
        drawn, (maps, picture) = draw(frame, size, text), _paths(folder, frame, text)
        maps.parent.mkdir(exist_ok=True)
        if drawn.relevancy is not None:
            np.save(maps, drawn.relevancy)
        if drawn.selection is not None:
            Image.fromarray(drawn.selection).save(picture)
        return drawn

    return draw_and_write


def _at_size(camera: Camera, size: Size, frame: str) -> Camera:
    if not camera.has_shape_of(size):
        raise DeixisError(f"{frame}: its labels are for {size} pixels, but the field's view is {camera.size}")
    return camera.resized(*size)


def _paths(folder: Path, frame: str, text: str) -> tuple[Path, Path]:
    def safe(name: str) -> str:
        return "".join(quote(one, safe="") if one in _UNSAFE or one < " " else one for one in name)

    inside = folder / (safe(frame.rpartition(".")[0] or frame).lstrip(".") or "frame")
    return inside / f"{safe(text)}.npy", inside / f"{safe(text)}.png"


def _read_maps(path: Path) -> np.ndarray:
    with blame(path):
        try:
            maps = np.array(np.lib.format.open_memmap(path, "r"), np.float32)
        except (OSError, ValueError, TypeError) as error:
            raise DeixisError(getattr(error, "strerror", None) or f"not an array of numbers: {error}") from None
        if maps.ndim not in (2, 3) or not maps.size or not np.isfinite(maps).all():
            raise DeixisError("relevancy is finite numbers, as [height, width] or [levels, height, width]")
    return maps.reshape(-1, *maps.shape[-2:])
