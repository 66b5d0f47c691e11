"""`deixis field build`, `query`, `export` and `view`."""

import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deixis.model.errors import DeixisError
from deixis.scripts.options import Json, Model, Picture, report, unused_path, write_picture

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


@app.command()
def export(
    folder: Path,
    text: Annotated[str | None, typer.Argument(help="A query, whose relevancy each Gaussian then carries.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new .ply file. [default: one in out/]")] = None,
    match: Annotated[int | None, typer.Option(min=1, help="Cut out this match alone; 1 is the best.")] = None,
    region: Annotated[int | None, typer.Option(help="Cut out this region alone, by its number.")] = None,
    as_json: Json = False,
) -> None:
    """Write the scene or one object as a 3DGS ply, in the input's coordinates."""
    if match and (text is None or region is not None):
        raise DeixisError("--match needs a query, and cannot go with --region")
    out = out or unused_path("field", ".ply")
    if out.exists() or out.suffix.lower() != ".ply":
        raise DeixisError(f"{out}: --out is a file that ends in .ply and does not exist yet")
    import torch

    from deixis.data.ply import write_gaussians
    from deixis.model import LanguageField

    field = LanguageField.load(folder)
    scores = {} if text is None else dict(zip(("relevancy", "matched"), field.select(text), strict=True))
    if match and text is not None:
        if len(matches := field.query(text)) < match:
            raise DeixisError(f"{text!r} has {len(matches)} matches, so match {match} cannot be cut out")
        region = matches[match - 1].region
    kept = torch.arange(len(field.gaussians)) if region is None else torch.from_numpy(field.gaussians_of(region))
    if not len(kept):
        raise DeixisError(f"region {region} has no Gaussians of its own")
    write_gaussians(out, field.gaussians[kept], {name: values[kept] for name, values in scores.items()})
    caption = None if region is None else field.regions[region].caption
    line = f"{out}: {len(kept):,} Gaussians" + (f" of {caption}" if caption else "")
    report({"ply": str(out), "gaussians": len(kept), "region": region, "caption": caption}, as_json, [line])


@app.command()
def view(
    folder: Path,
    host: Annotated[str, typer.Option(help="Whoever can reach this address can see the scene.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="If it is taken, the next free one is used.")] = 8080,
    as_json: Json = False,
) -> None:
    """Fly through a field in the browser: search it, and click a thing for its captions. Ctrl-C stops."""
    from deixis.model import LanguageField
    from deixis.scripts.viewer import open_viewer

    server = open_viewer(LanguageField.load(folder), host, port)
    url = f"http://{f'[{host}]' if ':' in host else host}:{server.get_port()}"
    report({"url": url}, as_json, [f"Open {url}"])
    sys.stdout.flush()
    with redirect_stdout(sys.stderr):
        with suppress(KeyboardInterrupt):
            server.sleep_forever()
        server.stop()
