"""`deixis ask`, `ground`, `describe` and `recognize`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deixis.model.errors import DeixisError, blame
from deixis.scripts.options import Json, Model, Picture, report, write_picture

if TYPE_CHECKING:
    from deixis.model import Grounding, Region

_FORMS = "X,Y for a click; X1,Y1,X2,Y2 for a box; 'X,Y X,Y ...' for a scribble; or a mask's image file"
_RESULT_FILES = (".jsonl", ".json")
Images = Annotated[Path, typer.Argument(help="An image, or a folder of them.")]
Regions = Annotated[list[str] | None, typer.Option("--region", "-r", help=f"In pixels: {_FORMS}. Repeatable.")]
Snap = Annotated[bool, typer.Option("--snap", help="Let SAM turn clicks and boxes into the object's outline.")]
Output = Annotated[
    Path | None,
    typer.Option("--out", help="A picture; or results, as .jsonl or as COCO .json. [default: a file in out/]"),
]


def ask(
    image: Path,
    question: Annotated[str, typer.Argument(help="Each <region> stands for the next --region.")],
    region: Regions = None,
    mark: Annotated[list[str] | None, typer.Option(help="A region to number on the image, from 1. Repeatable.")] = None,
    grounded: Annotated[bool, typer.Option("--grounded", help="Outline what the answer names.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Also draw where the model looked for each word.")] = False,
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
    from deixis.model.drawing import draw_attention, draw_groundings, draw_marks, draw_regions

    reply = GroundedModel.from_pretrained(model).chat(
        photo,
        question,
        regions,
        grounded,
        marks=marks,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        explain=explain,
    )
    picture = draw_regions(draw_groundings(photo, reply.groundings), regions, [one.name for one in regions])
    pictures = {"picture": write_picture(draw_marks(picture, marks), out, f"{image.stem}-ask", image)}
    if reply.attention:
        sheet, first = draw_attention(photo, reply.attention), pictures["picture"]
        pictures["attention_picture"] = write_picture(sheet, None, f"{first.stem}-attention", folder=first.parent)
    paths = {name: str(path) for name, path in pictures.items()}
    report(reply.summary() | paths, as_json, [reply.text, *_lines(reply.groundings)])


def ground(
    image: Images,
    phrases: Annotated[list[str] | None, typer.Argument()] = None,
    everything: Annotated[bool, typer.Option("--all", help="Instead of phrases, all that is recognised.")] = False,
    top_k: Annotated[int, typer.Option(min=1, help="With --all, how many names to look for.")] = 10,
    threshold: Annotated[float | None, typer.Option(help="The lowest score to keep. [default: the model's]")] = None,
    tiles: Annotated[bool | None, typer.Option(help="Search a large image tile by tile. [default: as trained]")] = None,
    model: Model = None,
    out: Output = None,
    as_json: Json = False,
) -> None:
    """Find and outline each phrase."""
    if everything == bool(phrases):
        raise DeixisError("give either phrases or --all")
    call, sought = ("ground", {"phrases": phrases}) if phrases else ("ground_all", {"top_k": top_k})
    options = {**sought, "threshold": threshold, "tiles": tiles}
    if _is_batch(image, out):
        return _run_batch(call, image, out, model, as_json, options)
    from deixis.model.image import load_image

    photo = load_image(image)
    from deixis.model import GroundedModel
    from deixis.model.drawing import draw_groundings

    found = getattr(GroundedModel.from_pretrained(model), call)(photo, **options)
    path = write_picture(draw_groundings(photo, found), out, f"{image.stem}-ground", image)
    report({"groundings": [one.summary() for one in found], "picture": str(path)}, as_json, _lines(found))


def describe(
    image: Images,
    region: Regions = None,
    snap: Snap = False,
    model: Model = None,
    out: Output = None,
    as_json: Json = False,
) -> None:
    """Caption each region or, with none, the whole image."""
    regions = _parse_regions(region, snap)
    if _is_batch(image, out):
        return _run_batch("describe", image, out, model, as_json, {"regions": regions})
    from deixis.model.image import load_image

    photo = load_image(image)
    from deixis.model import GroundedModel, Region
    from deixis.model.drawing import draw_regions
    from deixis.scripts import jobs

    captions = jobs.describe(GroundedModel.from_pretrained(model), photo, regions)["captions"]
    picture = draw_regions(photo, regions or [Region.box(0, 0, *photo.size)], captions)
    path = write_picture(picture, out, f"{image.stem}-describe", image)
    report({"captions": captions, "picture": str(path)}, as_json, captions)


def recognize(
    image: Images,
    region: Annotated[str | None, typer.Option("--region", "-r", help=f"Name only this: {_FORMS}.")] = None,
    snap: Snap = False,
    top_k: Annotated[int, typer.Option(min=1, help="How many names.")] = 10,
    model: Model = None,
    out: Annotated[
        Path | None, typer.Option(help="Results, as .jsonl or COCO .json. [default: a folder's go to out/]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Name the things in an image, best first."""
    regions = [] if region is None else _parse_regions([region], snap)
    if out or image.is_dir():
        return _run_batch("recognize", image, out, model, as_json, {"regions": regions, "top_k": top_k})
    from deixis.model.image import load_image

    photo = load_image(image)
    from deixis.model import GroundedModel
    from deixis.scripts import jobs

    labels = jobs.recognize(GroundedModel.from_pretrained(model), photo, top_k, regions)["labels"]
    report({"labels": labels}, as_json, [f"{one['text']}: score {one['score']:.3f}" for one in labels])


def _is_batch(image: Path, out: Path | None) -> bool:
    return image.is_dir() or (out is not None and out.suffix.lower() in _RESULT_FILES)


def _run_batch(
    job: str, source: Path, out: Path | None, model: str | None, as_json: bool, options: dict[str, Any]
) -> None:
    """`job` is a function of `jobs`, and `options` are its arguments."""
    out = out or Path("out") / f"{source.resolve().name}-{job.replace('_', '-')}.jsonl"
    if out.suffix.lower() not in _RESULT_FILES:
        raise DeixisError(f"{out}: a file of results ends in .jsonl, or in .json for COCO's form")
    from deixis.scripts import jobs
    from deixis.scripts.batch import run_batch

    result = run_batch(source, out, model, partial(getattr(jobs, job), **options))
    summary = f"{out}: {result['images']:,} images, {result['resumed']:,} of them from an earlier run"
    report(result, as_json, [*(f"left out: {problem}" for problem in result["problems"]), summary])
    raise typer.Exit(bool(result["problems"]))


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
