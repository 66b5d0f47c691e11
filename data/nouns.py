"""The labels of a record: the nouns of its captions, and its classes' names."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from deixis.data.records import LabelledObject, Record, clean

_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*|'s\b|[.,;:!?]")
_COMMON_NOUNS = ("NN0", "NN1", "NN2")  # the British National Corpus's tags: of either number, singular and plural
_MAX_WORDS = 200
# These speak of the picture or of places in it, and not of what it shows. Whole words only: a laptop stays one.
_NOT_THINGS = {
    *("image", "photo", "photograph", "picture", "view", "shot", "close-up", "closeup", "background", "foreground"),
    *("front", "top", "side", "middle", "bottom", "back", "left", "right", "other", "thing", "type", "kind"),
}


@cache
def _tagger() -> Any:
    from HanTa.HanoverTagger import HanoverTagger

    # Its model is a pickle. Given by name alone, it would first be looked for in the working folder.
    return HanoverTagger(str(files("HanTa") / "morphmodel_en.pgz"))


@lru_cache(maxsize=1 << 18)
def nouns(text: str) -> tuple[str, ...]:
    """The common nouns of English `text`, in lower case and singular, each once."""
    words = _WORD.findall(clean(text).lower())[:_MAX_WORDS]
    found = []
    for word, lemma, tag in _tagger().tag_sent(words) if words else ():
        if tag in _COMMON_NOUNS:
            # The tagger would make a sky of "skis".
            noun = word if tag != "NN2" else word[:-1] if word.endswith("is") else lemma.lower()
            found += [noun] * (len(noun) > 1 and noun not in _NOT_THINGS and not re.search(r"\d", noun))
    return tuple(dict.fromkeys(found))


def image_labels(record: Record) -> list[str]:
    return _labels([one["name"] for one in record["objects"]], record["captions"])


def object_labels(one: LabelledObject) -> list[str]:
    """Its class. Without one, the nouns of its descriptions, though those may also name its neighbours."""
    return _labels([one["name"]], [] if one["name"] else one["descriptions"] + one["expressions"])


def _labels(names: Iterable[str | None], texts: Iterable[str]) -> list[str]:
    # Commas part labels in files of answers, and LVIS tells senses apart in brackets.
    plain = (clean(re.sub(r"[_,]", " ", name).partition(" (")[0]).lower() for name in names if name)
    return sorted({*filter(None, plain), *(noun for text in texts for noun in nouns(text))})
