"""Options and output that several commands share."""

import json
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deixis.model.errors import DeixisError

if TYPE_CHECKING:
    from PIL import Image

_OUT = Path("out")

Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Model = Annotated[
    str | None, typer.Option(help="A release: its folder or hub id. [default: the shipped one]", envvar="DEIXIS_MODEL")
]
Picture = Annotated[
    Path | None, typer.Option("--out", help="Where to write the picture. [default: a new file in out/]")
]


def report(result: Any, as_json: bool, lines: list[str]) -> None:
    print(json.dumps(result, indent=1) if as_json else "\n".join(lines))


def write_picture(
    picture: "Image.Image", path: Path | None, stem: str, source: Path | None = None, folder: Path = _OUT
) -> Path:
    """To `path`, which may not be the `source` photograph, or else to a name in `folder` that is not taken."""
    from deixis.model.drawing import save_picture

    if path and source and path.exists() and path.samefile(source):
        raise DeixisError(f"{path}: --out would overwrite the image itself")
    path = path or unused_path(stem, ".jpg", folder)
    save_picture(picture, path)
    typer.echo(f"picture: {path}", err=True)
    return path


def unused_path(stem: str, suffix: str, folder: Path = _OUT) -> Path:
    """A name in `folder` that no file has."""
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return next(path for name in names if not (path := folder / name).exists())
