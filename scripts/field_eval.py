"""`deixis eval lerf-ovs`."""

import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from deixis.model.errors import DeixisError
from deixis.scripts.field_commands import Channel
from deixis.scripts.options import Json, report


def lerf_ovs(
    data: Annotated[Path | None, Option(help="One scene's folder of LERF-OVS labels.")] = None,
    queries: Annotated[str | None, Option(help="More queries: a JSON file, or shelf, kitchen or garden.")] = None,
    field: Annotated[Path | None, Option(help="The field to score.")] = None,
    maps: Annotated[Path | None, Option(help="Another method's FRAME/QUERY.npy or .png files, in its place.")] = None,
    channel: Channel = None,
    write_maps: Annotated[Path | None, Option(help="Also write the field's maps into this new folder.")] = None,
    as_json: Json = False,
) -> None:
    """A language field: LERF-OVS's 2D protocol, selection in 3D, held-out views, long and absent queries."""
    if bool(field) == bool(maps) or (maps and (channel or write_maps)):
        raise DeixisError("give either --field, which --channel and --write-maps go with, or --maps")
    with redirect_stdout(sys.stderr):
        from deixis.eval.field.labels import read_questions
        from deixis.eval.field.lerf_ovs import score_queries
        from deixis.eval.field.maps import also_to_files, find_view, from_field, from_files
        from deixis.eval.results import table
        from deixis.model import LanguageField
        from deixis.model.files import atomic_folder

        questions, held_out = read_questions(data, queries), []
        if field:
            loaded = LanguageField.load(field, channel)
            held_out = [frame for frame in questions.frames if find_view(loaded, frame) in loaded.held_out]
            draw, subject = from_field(loaded), {"field": str(field), "channel": loaded.channel}
        elif maps:
            draw, subject = from_files(maps), {"maps": str(maps)}
        with atomic_folder(write_maps) if write_maps else nullcontext() as draft:
            result = score_queries(questions, also_to_files(draw, draft) if draft else draw, held_out)
    lines = ["".join(f"{cell:<16}" for cell in row).rstrip() for row in table(result)]
    lines += ["", *(f"{name}: {meaning}" for name, meaning in result["meanings"].items())]
    lines += ["The queries of --queries are model-labelled."] * questions.model_labelled
    report({"benchmark": "lerf-ovs", **subject, **result}, as_json, lines)
