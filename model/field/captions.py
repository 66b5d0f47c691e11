"""A field's captions: as embeddings, and as a file that a user can correct."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, StringConstraints

from deixis.model.config import Settings, parse
from deixis.model.errors import DeixisError
from deixis.model.field.relevancy import CANONICAL, Calibration, Channel, Embedder, calibrate
from deixis.model.files import read_lines
from deixis.model.limits import MAX_QUERY_CHARACTERS

CAPTIONS = "captions.jsonl"
_Text = Annotated[str, StringConstraints(max_length=MAX_QUERY_CHARACTERS)]


class FieldRegion(Settings):
    caption: str
    captions_by_view: dict[str, str]
    corrected: bool = False  # by a user


class _Line(BaseModel):
    model_config = ConfigDict(extra="forbid")

    region: int
    caption: _Text | None = None
    captions_by_view: dict[str, _Text] | None = None
    center: object = None  # only to help a reader find the region


def embed_captions(
    captions: Sequence[dict[str, str]], embedder: Embedder, calibrated: bool | Calibration
) -> tuple[list[FieldRegion], Channel]:
    """A region's embedding is the mean of its captions', and its caption the one nearest to that."""
    # A region that has none gets a canonical phrase, to which no query can be closer than the phrase itself.
    texts = [list(by_view.values()) or [CANONICAL[0]] for by_view in captions]
    vectors = embedder([text for some in texts for text in some]).split([len(some) for some in texts])
    embeddings = F.normalize(torch.stack([some.mean(0) for some in vectors]), dim=1)
    regions = [
        FieldRegion(caption=some[int((own @ mean).argmax())], captions_by_view=by_view)
        for some, own, mean, by_view in zip(texts, vectors, embeddings, captions, strict=True)
    ]
    if isinstance(calibrated, bool):
        calibrated = calibrate(embedder) if calibrated else Calibration()
    return regions, Channel(embeddings, embedder, calibrated)


def read_corrections(path: Path, regions: Sequence[FieldRegion]) -> list[dict[str, str]]:
    """Each region's captions by view. A changed `caption` replaces them all, and a region with no line keeps them."""
    captions, lines_of = [region.captions_by_view for region in regions], dict[int, int]()
    for number, text in enumerate(read_lines(path), start=1):
        if not text.strip():
            continue
        where = f"{path}: line {number}"
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DeixisError(f"{where}: not valid JSON: {error}") from None
        line = parse(_Line, content, where)
        if not 0 <= line.region < len(regions):
            raise DeixisError(f"{where}: the field's regions are 0 to {len(regions) - 1}, not {line.region}")
        if lines_of.setdefault(line.region, number) != number:
            raise DeixisError(f"{where}: region {line.region} is also on line {lines_of[line.region]}")
        if line.caption is not None and line.caption != regions[line.region].caption:
            captions[line.region] = {"corrected": line.caption}
        elif line.captions_by_view is not None:
            captions[line.region] = line.captions_by_view
    return [{view: text for view, text in by_view.items() if text.strip()} for by_view in captions]
