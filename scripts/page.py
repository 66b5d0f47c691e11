"""One self-contained HTML page of pictures."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment
from PIL import Image

from deixis.model.files import write_text


@dataclass(frozen=True)
class Figure:
    picture: Image.Image
    caption: str

    @property
    def url(self) -> str:
        encoded = io.BytesIO()
        self.picture.save(encoded, "JPEG", quality=88)
        return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    figures: Sequence[Figure]
    table: Sequence[Sequence[str]] = ()


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    template = Environment(autoescape=True).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    write_text(path, template.render(title=title, sections=sections))
