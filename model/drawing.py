"""Pictures: outlines and labels over an image, numbered marks, and heat maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from deixis.model.compact_mask import CompactMask
from deixis.model.errors import DeixisError
from deixis.model.files import atomic
from deixis.model.region import Region
from deixis.model.results import Grounding, WordAttention

Colour = tuple[int, int, int]
_PALETTE: list[Colour] = [
    (0, 158, 255),
    (255, 176, 0),
    (0, 214, 130),
    (255, 84, 166),
    (165, 122, 255),
    (0, 225, 225),
    (255, 100, 40),
    (190, 230, 40),
]
_PANEL_SIDE, _PANEL_COLUMNS, _PANEL_TITLE, _PANEL_GAP = 224, 6, 26, 4


def draw_groundings(image: Image.Image, groundings: Sequence[Grounding], scores: bool = True) -> Image.Image:
    """Each phrase's masks and boxes in one colour."""
    picture = image.copy()
    found = [(_colour(index), g.phrase, one) for index, g in enumerate(groundings) for one in g.instances]
    for colour, _, instance in sorted(found, key=lambda entry: -entry[2].compact_mask.area):
        _tint(picture, instance.compact_mask, colour)
    for colour, phrase, instance in found:
        ImageDraw.Draw(picture).rectangle(instance.box, outline=colour, width=_stroke(picture))
        _label(picture, instance.box[:2], f"{phrase} {instance.score:.2f}" if scores else phrase, colour)
    return picture


def draw_regions(image: Image.Image, regions: Sequence[Region], labels: Sequence[str]) -> Image.Image:
    picture = image.copy()
    draw, stroke = ImageDraw.Draw(picture), _stroke(picture)
    for index, region in enumerate(regions):
        if region.kind == "mask":
            _tint(picture, CompactMask.of(region.data), _colour(index))
        elif region.kind == "box":
            draw.rectangle(region.bounds(image.size), outline=_colour(index), width=stroke)
        else:
            draw.line(region.data.ravel().tolist(), _colour(index), 3 * stroke, joint="curve")
            draw.circle(region.data[0].tolist(), 3 * stroke, _colour(index), "white")
    for index, (region, label) in enumerate(zip(regions, labels, strict=True)):
        x, y = region.bounds(image.size)[:2]
        _label(picture, (x + 4 * stroke * (region.kind == "point"), y), label, _colour(index))
    return picture


def draw_marks(image: Image.Image, regions: Sequence[Region]) -> Image.Image:
    """Paint 1, 2, 3... on `regions`. This is model input: changing its look changes what trained models see."""
    picture = image.copy()
    draw, radius = ImageDraw.Draw(picture), max(6, max(image.size) // 28)
    for number, region in enumerate(regions, start=1):
        points = region.sample_points(image.size, 64) * image.size
        centre = points[np.linalg.norm(points - points.mean(0), axis=1).argmin()].tolist()
        draw.circle(centre, radius, "black", "white")
        draw.text(centre, str(number), "white", ImageFont.load_default(1.4 * radius), anchor="mm")
    return picture


def draw_heat(image: Image.Image, heat: np.ndarray, mask: np.ndarray) -> Image.Image:
    """`heat` [height, width] from 0 to 1, and the outline of `mask`."""
    ramp = np.array([(10, 10, 50), (40, 30, 120), (150, 40, 120), (250, 120, 30), (255, 250, 140)])
    colours = np.stack([np.interp(heat, np.linspace(0, 1, len(ramp)), channel) for channel in ramp.T], -1)
    picture = Image.blend(image.convert("L").convert("RGB"), Image.fromarray(colours.astype(np.uint8)), 0.6)
    picture.paste("white", mask=Image.fromarray(_edge(mask, _stroke(picture))))
    return picture


def draw_attention(image: Image.Image, attention: Sequence[WordAttention]) -> Image.Image:
    """The image, and then a panel for each word, lit where it looked."""
    size = tuple(max(1, round(length * _PANEL_SIDE / max(image.size))) for length in image.size)
    small = image.convert("RGB").resize((size[0], size[1]))
    dim, panels = small.point(lambda value: value // 5), [("", small)]
    for one in attention:
        strength = Image.fromarray((255 * one.map / max(float(one.map.max()), 1e-30)).astype(np.uint8))
        panels.append((one.word, Image.composite(small, dim, strength.resize(small.size, Image.Resampling.BICUBIC))))
    columns, font = min(len(panels), _PANEL_COLUMNS), ImageFont.load_default(0.7 * _PANEL_TITLE)
    width, height = max(small.width, _PANEL_SIDE // 2) + _PANEL_GAP, small.height + _PANEL_TITLE
    sheet = Image.new("RGB", (columns * width - _PANEL_GAP, -(-len(panels) // columns) * height), "white")
    for index, (word, panel) in enumerate(panels):
        cell = Image.new("RGB", (width, height), "white")  # which cuts off a long word
        ImageDraw.Draw(cell).text((2, _PANEL_TITLE / 2), word[:60], "black", font, anchor="lm")
        cell.paste(panel, (0, _PANEL_TITLE))
        sheet.paste(cell, (index % columns * width, index // columns * height))
    return sheet


def save_picture(picture: Image.Image, path: Path) -> None:
    if path.suffix.lower() not in Image.registered_extensions():
        raise DeixisError(f"{path}: a picture's name ends in .png, .jpg or another image extension")
    with atomic(path) as draft:
        picture.save(draft, quality=90)


def _colour(index: int) -> Colour:
    return _PALETTE[index % len(_PALETTE)]


def _stroke(picture: Image.Image) -> int:
    return max(1, round(max(picture.size) / 400))


def _edge(mask: np.ndarray, width: int) -> np.ndarray:
    return mask & ~ndimage.minimum_filter(mask, 2 * width + 1, mode="constant")


def _tint(picture: Image.Image, mask: CompactMask, colour: Colour) -> None:
    if mask.area:
        inside = mask.inside()
        opacity = inside * np.uint8(100) + _edge(inside, _stroke(picture)) * np.uint8(155)
        picture.paste(colour, mask.window, Image.fromarray(opacity))


def _label(picture: Image.Image, corner: Sequence[float], text: str, colour: Colour) -> None:
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(max(11, max(picture.size) // 45))
    text = " ".join(text.split())[:60]
    _, _, width, height = draw.textbbox((0, 0), text, font)
    x = max(0, min(corner[0], picture.width - width - 4))
    y = max(0, min(corner[1], picture.height - height - 2))
    draw.rectangle((x, y, x + width + 4, y + height + 2), colour)
    draw.text((x + 2, y), text, "black", font)
