"""Names for objects that have only an outline, from the recognizer."""

from collections.abc import Iterable, Iterator

import xxhash

from deixis.data.images import open_record_image
from deixis.data.pointing import whole_shape
from deixis.data.records import Record
from deixis.data.synthesis.journal import Journal
from deixis.model.image import hash_image
from deixis.model.recognizer import Recognizer

_MIN_SCORE = 0.5  # under this, the likeliest name is more often wrong than right


def add_names(records: Iterable[Record], recognizer: Recognizer, identity: str, journal: Journal) -> Iterator[Record]:
    """`identity` tells recognizers apart. An object that it is unsure of stays without a name."""
    for record in records:
        if objects := record["objects"]:
            image = open_record_image(record)
            assert image
            key = xxhash.xxh3_128_hexdigest(repr([identity, hash_image(image), objects]).encode())
            if key not in journal.entries:
                tower = recognizer.encode(image)
                found = (recognizer.name(tower, image.size, 1, whole_shape(one, image.size)) for one in objects)
                journal.add({"key": key, "labels": [[one.summary() for one in some] for some in found]})
            for one, labels in zip(objects, journal.entries[key]["labels"], strict=True):
                one["name"] = next((label["text"] for label in labels if label["score"] >= _MIN_SCORE), None)
            record["partial"] = sorted({name for one in objects if (name := one["name"])})  # SAM may have missed some
            record["model_labelled"] = True
        yield record
