"""Visual Genome's `region_descriptions.json`, with `image_data.json` beside it."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, PositiveInt, RootModel

from deixis.data.readers.reading import Reading, fit_box
from deixis.data.records import Record, clean, new_object, size_of
from deixis.model.config import parse
from deixis.model.errors import DeixisError
from deixis.model.files import read_json

REGIONS, IMAGES = "region_descriptions.json", "image_data.json"


class _Image(BaseModel):
    url: str
    width: PositiveInt
    height: PositiveInt
    coco_id: int | None = None


class _Entry(BaseModel):
    id: int = Field(validation_alias=AliasChoices("id", "image_id"))
    regions: list[dict[str, Any]]


class _Region(BaseModel):
    phrase: str
    x: FiniteFloat
    y: FiniteFloat
    width: FiniteFloat
    height: FiniteFloat


def read_visual_genome(reading: Reading, content: list[Any]) -> list[Record]:
    path = reading.path.with_name(IMAGES)
    listed = parse(RootModel[list[dict[str, Any]]], read_json(path), path).root
    images = {str(entry.get("image_id", entry.get("id"))): entry for entry in listed}
    records = []
    for number, raw in enumerate(content, start=1):
        regions = []
        with reading.entry(f"entry {number}") as origin:
            entry = parse(_Entry, raw)
            if str(entry.id) not in images:
                raise DeixisError(f"image {entry.id} is not in {IMAGES}")
            image = parse(_Image, images[str(entry.id)], IMAGES)
            records.append(reading.record(origin, image.url, (image.width, image.height)))
            records[-1]["coco_id"], regions = image.coco_id, entry.regions
        for raw_region in regions:
            with reading.entry(f"region {raw_region.get('region_id')}"):
                region, (width, height) = parse(_Region, raw_region), size_of(records[-1])
                # The published file has regions with no words, and boxes wholly off their image.
                if region.phrase.strip() and region.x < width and region.y < height:
                    corners = [region.x, region.y, region.x + region.width, region.y + region.height]
                    records[-1]["objects"].append(new_object(None, fit_box(corners, (width, height))))
                    records[-1]["objects"][-1]["descriptions"].append(clean(region.phrase))
    return records


def read_image_data(reading: Reading, _content: list[Any]) -> list[Record]:
    """Pointed at the file of sizes, read the regions beside it."""
    regions = reading.beside(REGIONS)
    return read_visual_genome(regions, read_json(regions.path))
