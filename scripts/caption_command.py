"""`deixis caption`."""

from pathlib import Path
from typing import Annotated

import typer

from deixis.scripts.options import Json, Model, Picture, report, write_picture


def caption(
    image: Path,
    beams: Annotated[int, typer.Option(help="1 is greedy.")] = 3,
    model: Model = None,
    out: Picture = None,
    as_json: Json = False,
) -> None:
    """Caption an image with the attention captioner, and draw where each word looked."""
    from deixis.model.image import load_image

    photo = load_image(image)
    from deixis.model.captioner import Captioner
    from deixis.model.drawing import draw_attention

    reply = Captioner.from_pretrained(model).caption(photo, beams)
    path = write_picture(draw_attention(photo, reply.attention), out, f"{image.stem}-caption", image)
    looks = [one.summary() for one in reply.attention]
    report({"text": reply.text, "attention": looks, "picture": str(path)}, as_json, [reply.text])
