"""`deixis release`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from deixis.model.errors import DeixisError
from deixis.model.files import read_text
from deixis.scripts.options import Json, report


def release(
    run: Annotated[Path, typer.Argument(help="A run, or one stage's model folder. With --push alone, a release.")],
    out: Annotated[Path | None, typer.Option(help="A new folder.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write the whole backbone, with adapters folded in.")] = False,
    precision: Annotated[Literal["fp32", "bf16"], typer.Option(help="Of a merged backbone.")] = "fp32",
    half: Annotated[bool, typer.Option("--half", help="Round the trained weights to fp16.")] = False,
    notes: Annotated[Path | None, typer.Option(help="Markdown for the model card: its making and limits.")] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload the release to the model hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public, not private.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Remove the files that the repository has.")] = False,
    as_json: Json = False,
) -> None:
    """Write a run's model as a folder that can be moved anywhere, and upload it if asked."""
    if out is None and (merge or half or notes or not push):
        raise DeixisError("give --out, the new folder for the release")
    if not push and (public or replace):
        raise DeixisError("--public and --replace go with --push")
    from deixis.train import pushing

    if push:
        pushing.check_name(push)
    with redirect_stdout(sys.stderr):
        if out:
            from deixis.model.devices import choose_device, choose_dtype
            from deixis.train.companion_release import release_all
            from deixis.train.release import release as write_release

            dtype, text = choose_dtype(precision, choose_device("cpu")), read_text(notes) if notes else None
            release_all(run, out, lambda source, folder: write_release(source, folder, merge, dtype, half, text))
        folder = out or run
        pushed = pushing.push(folder, push, public, replace) if push else {}
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    lines = [f"{folder}: {size / 1e6:.1f} MB", *(f"{name}: {value}" for name, value in pushed.items())]
    report({"release": str(folder), "bytes": size, **pushed}, as_json, lines)
