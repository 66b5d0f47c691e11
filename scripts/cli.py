"""The `deixis` command. Heavy libraries are imported inside the commands, so that --help is instant."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from deixis.model.errors import exit_on_mistake, require_extras
from deixis.scripts import data_commands, eval_commands, field_commands, image_commands
from deixis.scripts.bench.command import bench
from deixis.scripts.caption_command import caption
from deixis.scripts.options import Json, report
from deixis.scripts.release_command import release
from deixis.scripts.web.command import serve

app = typer.Typer(
    help="Grounded multimodal models: regions in; boxes, masks and 3D language fields out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (image_commands.ask, image_commands.ground, image_commands.describe, image_commands.recognize):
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
    require_extras("train", "field")
    from deixis.scripts.quickstart import run_quickstart

    with redirect_stdout(sys.stderr):
        result = run_quickstart(out, recipe)
    scores = ", ".join(f"{name} {score['value']:.2f}" for name, score in result["smoke_test"].items())
    matches = ", ".join(match["caption"] for match in result["matches"]) or "no match"
    lines = [f"Smoke test on two held-out photographs: {scores}", f"Field query {result['query']!r}: {matches}"]
    report(
        result, as_json, [*lines, *(f"{name.capitalize()}: {result[name]}" for name in ("release", "field", "page"))]
    )


app.command()(release)
app.command()(serve)
app.command()(bench)


def main() -> None:
    with exit_on_mistake():
        app()
