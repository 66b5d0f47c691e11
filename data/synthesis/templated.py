"""Adding templated chats of the chosen kinds to records."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

import numpy as np

from deixis.data.records import TEMPLATED_KINDS, Chat, Record
from deixis.data.synthesis import instructions, robustness
from deixis.data.synthesis.expressions import unique_expressions
from deixis.model import hub
from deixis.model.errors import DeixisError
from deixis.model.field.embedder import TextEmbedder

_SINGLES: dict[str, Callable[..., Iterator[Chat]]] = {
    "region_to_text": instructions.region_to_text,
    "text_to_region": instructions.text_to_region,
    "expression": instructions.expression,
    "relation": instructions.relation,
    "counting": instructions.counting,
    "grounded_caption": instructions.grounded_caption,
}


class NameLikeness:
    """Cosines between embedded class names."""

    def __init__(self, embedder: str) -> None:
        self._embedder = cache(lambda: TextEmbedder(hub.pin(embedder)))
        self._vectors: dict[str, np.ndarray] = {}

    def __call__(self, name: str, others: list[str]) -> np.ndarray:
        if new := [text for text in dict.fromkeys((name, *others)) if text not in self._vectors]:
            self._vectors.update(zip(new, self._embedder()(new).numpy(), strict=True))
        return np.stack([self._vectors[other] for other in others]) @ self._vectors[name]


def synthesize(
    records: Iterable[Record],
    kinds: Sequence[str],
    per_image: int,
    seed: int,
    counts: Counter[str],
    likeness: robustness.Likeness,
) -> Iterator[Record]:
    """Up to `per_image` chats of each kind, or pairs for the three that mislead. `counts` tallies them."""
    if unknown := set(kinds) - set(TEMPLATED_KINDS):
        raise DeixisError(f"unknown kind {min(unknown)!r}; the kinds are {', '.join(TEMPLATED_KINDS)} and llm_chat")
    pairs: dict[str, Callable[..., Iterator[robustness.Pair]]] = {
        "absent": robustness.absent,
        "near_miss": partial(robustness.near_miss, likeness=likeness),
        "false_premise": robustness.false_premise,
    }
    for number, record in enumerate(records):
        asked = {_asked(chat) for chat in record["chats"]}
        for kind in kinds if record["objects"] else ():
            rng = np.random.default_rng([seed, number, TEMPLATED_KINDS.index(kind)])
            made = pairs[kind](record, rng) if kind in pairs else ((chat,) for chat in _SINGLES[kind](record, rng))
            for chats in islice((chats for chats in made if _asked(chats[0]) not in asked), per_image):
                for chat in chats:
                    chat["kind"] = kind
                record["chats"] += chats
                counts[kind] += len(chats)
        # These let `ground` itself learn to tell instances apart.
        for index, texts in unique_expressions(record).items() if "expression" in kinds else ():
            known = record["objects"][index]["expressions"]
            known += [text for text in texts if text not in known]
        yield record


def _asked(chat: Chat) -> str:
    return repr(chat["turns"])
