"""`deixis ask`, `ground` and `describe`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deixis.model.errors import DeixisError, blame
from deixis.scripts.options import Json, Model, Picture, report, write_picture

if TYPE_CHECKING:
    from deixis.model import Grounding, Region

_FORMS = "X,Y for a click; X1,Y1,X2,Y2 for a box; 'X,Y X,Y ...' for a scribble; or a mask's image file"
Regions = Annotated[list[str] | None, typer.Option("--region", "-r", help=f"In pixels: {_FORMS}. Repeatable.")]
Snap = Annotated[bool, typer.Option("--snap", help="Let SAM turn clicks and boxes into the object's outline.")]


def ask(
    image: Path,
    question: Annotated[str, typer.Argument(help="Each <region> stands for the next --region.")],
    region: Regions = None,
    mark: Annotated[list[str] | None, typer.Option(help="A region to number on the image, from 1. Repeatable.")] = None,
    grounded: Annotated[bool, typer.Option("--grounded", help="Outline what the answer names.")] = False,
    snap: Snap = False,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    model: Model = None,
    out: Picture = None,
    as_json: Json = False,
) -> None:
    """Ask a question about an image."""
    from deixis.model.image import load_image

    photo, regions, marks = load_image(image), _parse_regions(region, snap), _parse_regions(mark, False)
    from deixis.model import GroundedModel
    from deixis.model.drawing import draw_groundings, draw_marks, draw_regions

    reply = GroundedModel.from_pretrained(model).chat(
        photo, question, regions, grounded, marks=marks, max_new_tokens=max_new_tokens, temperature=temperature
    )
    picture = draw_regions(draw_groundings(photo, reply.groundings), regions, [one.name for one in regions])
    path = write_picture(draw_marks(picture, marks), out, f"{image.stem}-ask", image)
    report(reply.summary() | {"picture": str(path)}, as_json, [reply.text, *_lines(reply.groundings)])


def ground(
    image: Path,
    phrases: list[str],
    threshold: Annotated[float | None, typer.Option(help="The lowest score to keep. [default: the model's]")] = None,
    tiles: Annotated[bool | None, typer.Option(help="Search a large image tile by tile. [default: as trained]")] = None,
    model: Model = None,
    out: Picture = None,
    as_json: Json = False,
) -> None:
    """Find and outline each phrase."""
    from deixis.model.image import load_image

    photo = load_image(image)
    from deixis.model import GroundedModel
    from deixis.model.drawing import draw_groundings

    found = GroundedModel.from_pretrained(model).ground(photo, phrases, threshold, tiles=tiles)
    path = write_picture(draw_groundings(photo, found), out, f"{image.stem}-ground", image)
    report({"groundings": [one.summary() for one in found], "picture": str(path)}, as_json, _lines(found))


def describe(
    image: Path,
    region: Regions = None,
    snap: Snap = False,
    model: Model = None,
    out: Picture = None,
    as_json: Json = False,
) -> None:
    """Caption each region or, with none, the whole image."""
    from deixis.model.image import load_image

    photo, regions = load_image(image), _parse_regions(region, snap)
    from deixis.model import GroundedModel, Region
    from deixis.model.conversation import CAPTION_PROMPTS
    from deixis.model.drawing import draw_regions

    loaded = GroundedModel.from_pretrained(model)
    captions = loaded.describe(photo, regions) if regions else [loaded.chat(photo, CAPTION_PROMPTS[0]).text]
    picture = draw_regions(photo, regions or [Region.box(0, 0, *photo.size)], captions)
    path = write_picture(picture, out, f"{image.stem}-describe", image)
    report({"captions": captions, "picture": str(path)}, as_json, captions)


def _parse_regions(texts: list[str] | None, snap: bool) -> list["Region"]:
    regions = []
    for text in texts or []:
        with blame(f"region {text!r}"):
            regions.append(_parse_region(text, snap))
    return regions


def _parse_region(text: str, snap: bool) -> "Region":
    import numpy as np

    from deixis.model.image import load_mask
    from deixis.model.region import Region

    if Path(text).suffix[1:].isalpha():
        return Region.mask(load_mask(Path(text)))
    try:
        pieces = [
            np.array(piece.split(","), dtype=float) for piece in ",".join(map(str.strip, text.split(","))).split()
        ]
    except ValueError:
        pieces = []
    lengths = [len(piece) for piece in pieces]
    if lengths == [2]:
        return Region.point(*pieces[0].tolist(), snap=snap)
    if lengths == [4]:
        return Region.box(*pieces[0].tolist(), snap=snap)
    if set(lengths) == {2}:
        return Region.scribble(pieces)
    raise DeixisError(f"write {_FORMS}")


def _lines(groundings: list["Grounding"]) -> list[str]:
    lines = []
    for grounding in groundings:
        found = [f"box {[round(value) for value in one.box]}, score {one.score:.2f}" for one in grounding.instances]
        lines += [f"{grounding.phrase}: {one}" for one in found or ["not found"]]
    return lines
