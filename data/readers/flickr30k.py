"""Flickr30k Entities: `Sentences/ID.txt`, and `Annotations/ID.xml` where there is one."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from deixis.data.readers.reading import Reading, fit_box, numbers, read_xml
from deixis.data.records import Record, clean, new_chat, new_exchange, new_object, size_of
from deixis.model.conversation import CAPTION_PROMPTS
from deixis.model.errors import DeixisError
from deixis.model.files import read_text

_PHRASE = re.compile(r"\[/EN#(\d+)\S* ([^\[\]]+)\]")
_SPACE_BEFORE_MARK = re.compile(r" ([.,;:!?]|'s\b)")


def read_flickr30k(reading: Reading, _content: None) -> list[Record]:
    """`reading.path` is the Sentences folder, or one file of it."""
    files = sorted(reading.path.glob("[!.]*.txt")) if reading.path.is_dir() else [reading.path]
    records = []
    for path in files:
        with reading.entry("sentences", path) as origin:
            boxes = path.parent.with_name("Annotations") / f"{path.stem}.xml"
            records.append(_read_image(reading, origin, path, read_xml(boxes) if boxes.exists() else None))
    return records


def _read_image(reading: Reading, origin: str, path: Path, boxes: Element | None) -> Record:
    size = (
        None
        if boxes is None
        else numbers(boxes.findtext(f"size/{side}") for side in ("width", "height")).astype(int).tolist()
    )
    record = reading.record(origin, f"{path.stem}.jpg", size)
    entities: dict[str, list[int]] = {}
    for entry in [] if boxes is None else boxes.iterfind("object[bndbox]"):
        x1, y1, x2, y2 = numbers(entry.findtext(f"bndbox/{corner}") for corner in ("xmin", "ymin", "xmax", "ymax"))
        for name in entry.iterfind("name"):
            entities.setdefault((name.text or "").strip(), []).append(len(record["objects"]))
        # Pixels count from 1, and both ends are inside.
        record["objects"].append(new_object(None, fit_box([x1 - 1, y1 - 1, x2, y2], size_of(record))))

    for line in filter(None, map(clean, read_text(path).splitlines())):
        before, *rest = _PHRASE.split(_SPACE_BEFORE_MARK.sub(r"\1", line))
        pieces: list[str | tuple[str, list[int]]] = [before]
        for entity, phrase, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            indices = entities.get(entity, [])
            pieces += [(phrase, indices) if indices else phrase, after]
            if len(indices) == 1 and phrase not in (descriptions := record["objects"][indices[0]]["descriptions"]):
                descriptions.append(phrase)
        exchange = new_exchange(CAPTION_PROMPTS[0], pieces)
        if "/EN#" in exchange["answer"]:
            raise DeixisError(f"a phrase is not closed in {line!r:.80}")
        record["captions"].append(exchange["answer"])
        if exchange["links"]:
            record["chats"].append(new_chat([exchange], "grounded_caption"))
    return record
