"""`deixis field build` and `query`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deixis.scripts.options import Json, Model, Picture, report, write_picture

app = typer.Typer(help="Build and query 3D language fields.", no_args_is_help=True)


@app.command()
def build(
    scene: Annotated[Path, typer.Argument(help="A nerfstudio folder whose frames have depth.")],
    out: Annotated[Path, typer.Option(help="A new folder for the field.")],
    settings: Annotated[
        list[str] | None, typer.Argument(help="Such as key_views=10.", metavar="[KEY=VALUE]...")
    ] = None,
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Caption a scene's regions with a trained model, and put them on 3D Gaussians."""
    from deixis.data.nerfstudio import read_nerfstudio
    from deixis.model.config import parse
    from deixis.model.field.building import FieldSettings
    from deixis.train.field_job import build_and_save_field

    chosen = parse(FieldSettings, dict(setting.partition("=")[::2] for setting in settings or []), "settings")
    field = build_and_save_field(read_nerfstudio(scene), model, chosen, out)
    counts = {"views": len(field.cameras), "gaussians": len(field.gaussians), "regions": len(field.regions)}
    report(
        {"field": str(out), **counts}, as_json, [f"{out}: " + ", ".join(f"{n:,} {name}" for name, n in counts.items())]
    )


@app.command()
def query(
    folder: Path,
    text: str,
    view: Annotated[
        str | None, typer.Option(help="The photograph to draw the result from. [default: the first]")
    ] = None,
    out: Picture = None,
    mask: Annotated[Path | None, typer.Option(help="Also write the matches' mask, as a black and white image.")] = None,
    as_json: Json = False,
) -> None:
    """List the things that match a text, and draw a heat map."""
    from PIL import Image

    from deixis.model import LanguageField
    from deixis.model.drawing import draw_heat, save_picture

    field = LanguageField.load(folder)
    matches, drawn = field.query(text), field.render(text, view or next(iter(field.cameras)))
    path = write_picture(draw_heat(drawn.image, drawn.relevancy, drawn.mask), out, "field-query")
    if mask:
        save_picture(Image.fromarray(drawn.mask), mask)
    lines = [f"{one.caption}: score {one.score:.2f}, at {[round(value, 3) for value in one.center]}" for one in matches]
    report({"matches": [asdict(one) for one in matches], "picture": str(path)}, as_json, lines or ["no match"])
