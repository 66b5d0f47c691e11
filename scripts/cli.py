"""The `deixis` command. Heavy libraries are imported inside the commands, so that --help is instant."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from deixis.model.errors import exit_on_mistake
from deixis.scripts import data_commands, eval_commands, field_commands, image_commands
from deixis.scripts.bench.command import bench
from deixis.scripts.caption_command import caption
from deixis.scripts.options import Json, report

app = typer.Typer(
    help="Grounded multimodal models: regions in; boxes, masks and 3D language fields out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (image_commands.ask, image_commands.ground, image_commands.describe):
    app.command()(command)
app.command()(caption)
app.add_typer(data_commands.app, name="data")
app.add_typer(eval_commands.app, name="eval")
app.add_typer(field_commands.app, name="field")


@app.command()
def quickstart(
    out: Annotated[Path, typer.Option(help="The same command with the same folder resumes.")] = Path("out/quickstart"),
    recipe: Annotated[Literal["quickstart", "tiny"], typer.Option(help="tiny has random weights.")] = "quickstart",
    as_json: Json = False,
) -> None:
    """Train all stages on a few photographs, release the model, build a field, and write a page of pictures."""
    from deixis.scripts.quickstart import run_quickstart

    with redirect_stdout(sys.stderr):
        result = run_quickstart(out, recipe)
    scores = ", ".join(f"{name} {score['value']:.2f}" for name, score in result["smoke_test"].items())
    matches = ", ".join(match["caption"] for match in result["matches"]) or "no match"
    lines = [f"Smoke test on two held-out photographs: {scores}", f"Field query {result['query']!r}: {matches}"]
    report(
        result, as_json, [*lines, *(f"{name.capitalize()}: {result[name]}" for name in ("release", "field", "page"))]
    )


@app.command()
def release(
    run: Annotated[Path, typer.Argument(help="A run, or one stage's model folder.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write the whole backbone, with adapters folded in.")] = False,
    precision: Annotated[Literal["fp32", "bf16"], typer.Option(help="Of a merged backbone.")] = "fp32",
    as_json: Json = False,
) -> None:
    """Write a run's model as a folder that can be moved anywhere."""
    from deixis.model.devices import choose_device, choose_dtype
    from deixis.train.companion_release import release_all
    from deixis.train.release import release as write_release

    with redirect_stdout(sys.stderr):
        dtype = choose_dtype(precision, choose_device("cpu"))
        release_all(run, out, lambda source, folder: write_release(source, folder, merge, dtype))
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    report({"release": str(out), "bytes": size}, as_json, [f"{out}: {size / 1e6:.1f} MB"])


app.command()(bench)


def main() -> None:
    with exit_on_mistake():
        app()
