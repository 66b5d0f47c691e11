"""Masks for objects that have only a box, drawn by SAM."""

from collections.abc import Iterable, Iterator

import xxhash

from deixis.data.images import open_record_image
from deixis.data.masks import encode_mask
from deixis.data.records import Record
from deixis.data.synthesis.journal import Journal
from deixis.model.errors import blame
from deixis.model.image import hash_image
from deixis.model.nets.sam import Sam, to_mask
from deixis.model.region import Region


def add_masks(records: Iterable[Record], sam: Sam, journal: Journal) -> Iterator[Record]:
    """Masks that the labels already have are kept."""
    for record in records:
        bare = [one for one in record["objects"] if not one["mask"] and not one["crowd"]]
        with blame(record["origin"]):
            image = open_record_image(record) if bare else None
        if image:
            key = xxhash.xxh3_128_hexdigest(repr([hash_image(image), [one["box"] for one in bare]]).encode())
            if key not in journal.entries:
                features = sam.encode(image)
                masks = (
                    to_mask(sam.outline(features, image.size, Region.box(*one["box"])), image.size) for one in bare
                )
                journal.add({"key": key, "masks": [encode_mask(mask) if mask.any() else None for mask in masks]})
            for one, mask in zip(bare, journal.entries[key]["masks"], strict=True):
                one["mask"] = mask
            record["model_labelled"] = True
        yield record
