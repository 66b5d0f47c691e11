"""`deixis field build`, `rebuild`, `query`, `export` and `view`."""

import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from deixis.model.errors import DeixisError
from deixis.scripts.options import Json, Model, Picture, report, unused_path, write_picture

app = typer.Typer(help="Build and query 3D language fields.", no_args_is_help=True)
Channel = Annotated[
    Literal["captions", "image", "fused"] | None, typer.Option(help="What answers. [default: all that the field has]")
]
_Embedder = Annotated[str | None, typer.Option(help="A sentence-transformers model, BERT or an LLM.")]


@app.command()
def build(
    scene: Annotated[Path, typer.Argument(help="A nerfstudio, COLMAP or 3DGS folder, or a folder of photographs.")],
    out: Annotated[Path, typer.Option(help="A new folder for the field. The same command resumes.")],
    settings: Annotated[
        list[str] | None, typer.Argument(help="Such as key_views=10.", metavar="[KEY=VALUE]...")
    ] = None,
    model: Model = None,
    images: Annotated[str | None, typer.Option(help="The folder of photographs, if it is not in the scene.")] = None,
    splat: Annotated[str | None, typer.Option(help="A 3DGS ply that was trained on the scene.")] = None,
    captioner: Annotated[str | None, typer.Option(help="A VLM to ask about crops, in place of --model.")] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="The captioner's OpenAI-compatible address. The key is OPENAI_API_KEY.")
    ] = None,
    prompts: Annotated[str | None, typer.Option(help="A VQA jsonl of the questions about each crop.")] = None,
    export_questions: Annotated[
        Path | None, typer.Option(help="Only write the crops and their questions, into this new folder.")
    ] = None,
    answers: Annotated[str | None, typer.Option(help="A VQA jsonl that answers exported questions.")] = None,
    embedder: _Embedder = None,
    work: Annotated[Path | None, typer.Option(help="Where finished steps are kept. [default: OUT.work]")] = None,
    as_json: Json = False,
) -> None:
    """Caption a scene's regions, and put them on 3D Gaussians."""
    from deixis.data.scenes import read_scene
    from deixis.model.config import parse
    from deixis.model.field.settings import FieldSettings
    from deixis.model.field.work_folder import WorkFolder
    from deixis.model.files import require_free
    from deixis.train import field_job

    options = {"images": images, "splat": splat, "embedder": embedder, "prompts": prompts}
    options |= {"captioner": captioner, "endpoint": endpoint, "answers": answers}
    given = dict(setting.partition("=")[::2] for setting in settings or [])
    chosen = parse(FieldSettings, given | {key: value for key, value in options.items() if value}, "settings")
    steps = WorkFolder(work) if work else WorkFolder.beside(out)
    if steps.path.resolve().is_relative_to(out.resolve()):
        raise DeixisError(f"{steps.path}: --work cannot lie inside --out")
    require_free(out)
    with redirect_stdout(sys.stderr):
        posed = read_scene(scene, steps, chosen.images, chosen.splat)
        if export_questions:
            counts = field_job.export_questions(posed, chosen, export_questions, steps)
        else:
            counts = field_job.build_and_save_field(posed, model, chosen, out, work=steps)
    written = export_questions or out
    lines = [f"{written}: " + ", ".join(f"{n:,} {name}" for name, n in counts.items())]
    lines.append(f"{steps.path} keeps the steps for another build, and may be deleted.")
    report({"out" if export_questions else "field": str(written), **counts, "work": str(steps.path)}, as_json, lines)


@app.command()
def rebuild(
    folder: Path,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    captions: Annotated[Path | None, typer.Option(help="Corrections. [default: the field's captions.jsonl]")] = None,
    embedder: _Embedder = None,
    calibrate: Annotated[
        bool | None, typer.Option(help="Fit relevancy to the embedder. [default: for a new one]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Embed a field's captions again, after correcting them or with another embedder. It needs no scene or model."""
    from deixis.model import LanguageField, hub
    from deixis.model.field.captions import CAPTIONS, embed_captions, read_corrections
    from deixis.model.field.embedder import TextEmbedder
    from deixis.model.files import require_free

    require_free(out)
    field = LanguageField.load(folder)
    texts = before = [region.captions_by_view for region in field.regions]
    if captions or (folder / CAPTIONS).exists():  # fields of releases 0.1 and 0.2 have none
        texts = read_corrections(captions or folder / CAPTIONS, field.regions)
    model = TextEmbedder(hub.pin(embedder)) if embedder else field.captions.embedder
    unchanged = embedder is None and calibrate is None
    regions, channel = embed_captions(texts, model, field.captions.calibration if unchanged else calibrate is not False)
    changed = [old != new for old, new in zip(before, texts, strict=True)]
    for index, old in enumerate(field.regions):
        regions[index] = regions[index].model_copy(update={"corrected": old.corrected or changed[index]})
    replace(field, regions=regions, captions=channel).save(out)
    report({"field": str(out), "corrected": sum(changed)}, as_json, [f"{out}: {sum(changed):,} regions corrected"])


@app.command()
def query(
    folder: Path,
    text: str,
    view: Annotated[
        str | None, typer.Option(help="The photograph to draw the result from. [default: the first]")
    ] = None,
    out: Picture = None,
    mask: Annotated[Path | None, typer.Option(help="Also write the matches' mask, as a black and white image.")] = None,
    channel: Channel = None,
    as_json: Json = False,
) -> None:
    """List the things that match a text, and draw a heat map."""
    from PIL import Image

    from deixis.model import LanguageField
    from deixis.model.drawing import draw_heat, save_picture

    field = LanguageField.load(folder, channel)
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
    channel: Channel = None,
    as_json: Json = False,
) -> None:
    """Write the scene or one object as a 3DGS ply, in the input's coordinates."""
    if match and (text is None or region is not None):
        raise DeixisError("--match needs a query, and cannot go with --region")
    out = out or unused_path("field", ".ply")
    if out.exists() or out.suffix.lower() != ".ply":
        raise DeixisError(f"{out}: --out is a file that ends in .ply and does not exist yet")
    import torch

    from deixis.model import LanguageField
    from deixis.model.field.ply import write_gaussians

    field = LanguageField.load(folder, channel)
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
    channel: Channel = None,
    as_json: Json = False,
) -> None:
    """Fly through a field in the browser: search it, and click a thing for its captions. Ctrl-C stops."""
    from deixis.model import LanguageField
    from deixis.scripts.viewer import open_viewer

    server = open_viewer(LanguageField.load(folder, channel), host, port)
    url = f"http://{f'[{host}]' if ':' in host else host}:{server.get_port()}"
    report({"url": url}, as_json, [f"Open {url}"])
    sys.stdout.flush()
    with redirect_stdout(sys.stderr):
        with suppress(KeyboardInterrupt):
            server.sleep_forever()
        server.stop()
