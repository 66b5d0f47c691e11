"""Which classes a free text names."""

import re
from collections.abc import Mapping, Sequence

from deixis.data.synthesis.words import nouns_for
from deixis.eval.graders import Graders

_NEGATED = re.compile(r"(?:\b(?:not|no|nor|neither|rather than|instead of)\b|n't\b)(?:(?!\bbut\b)[^,.;])*")
_MIN_COSINE = 0.4  # under this a text is like no class, however few there are to choose from


class ClassNames:
    def __init__(self, synonyms: Mapping[str, Sequence[str]]) -> None:
        self.names = list(synonyms)
        self._classes: dict[str, set[str]] = {}
        for name, others in synonyms.items():
            # LVIS tells senses apart in brackets, as in "bat (animal)", and nobody says those.
            for noun in (noun for one in (name, *others) for noun in nouns_for(one.partition(" (")[0])):
                self._classes.setdefault(noun, set()).add(name)
        # The longest noun wins, so that a hot dog is not a dog.
        nouns = "|".join(map(re.escape, sorted(self._classes, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<!\w)(?:{nouns})(?!\w)")

    def mentions(self, text: str) -> list[set[str]]:
        """For each noun of `text` that is not negated, the classes that it may mean."""
        return [self._classes[noun] for noun in self._pattern.findall(_NEGATED.sub("", text.lower())) if noun]

    def places(self, text: str) -> list[tuple[int, set[str]]]:
        """Where each noun of lower-case `text` starts, negated or not, and the classes that it may mean."""
        return [(noun.start(), self._classes[noun[0]]) for noun in self._pattern.finditer(text) if noun[0]]

    def is_named(self, name: str, text: str) -> bool:
        return any(name in classes for classes in self.mentions(text))

    def nearest(self, texts: Sequence[str], graders: Graders) -> list[str | None]:
        """The class whose name is most like each text, by embedding."""
        cosines = graders.embed(texts) @ graders.embed(self.names).T if texts else []
        return [
            self.names[row.argmax()] if text and row.max() >= _MIN_COSINE else None
            for text, row in zip(texts, cosines, strict=True)
        ]
