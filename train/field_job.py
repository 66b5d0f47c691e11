"""Stage 5's work, shared by its entry file and `deixis field build`."""

import tempfile
from pathlib import Path

from deixis.model.config import Precision
from deixis.model.field.building import FieldSettings, build_field
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.language_field import LanguageField
from deixis.model.field.view import View
from deixis.model.files import require_free
from deixis.model.grounded import GroundedModel
from deixis.model.tiny import resolve_source


def build_and_save_field(
    views: list[View], model: Path | str | None, settings: FieldSettings, out: Path, precision: Precision = "auto"
) -> LanguageField:
    require_free(out)
    captioner = GroundedModel.from_pretrained(model, precision=precision)
    with tempfile.TemporaryDirectory() as scratch:
        field = build_field(views, captioner, TextEmbedder(resolve_source(settings.embedder, Path(scratch))), settings)
        field.save(out)
    return field
