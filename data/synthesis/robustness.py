"""Questions that invite a hallucination. Each comes with a true one in the same words, so wording gives no hint."""

from collections.abc import Callable, Iterator

import numpy as np

from deixis.data.records import Chat, Record, new_chat, new_exchange, objects_by_name
from deixis.data.synthesis.captions import Piece, find_nouns
from deixis.data.synthesis.expressions import is_noticeable
from deixis.data.synthesis.instructions import countable_names, placed_pairs, shuffled
from deixis.data.synthesis.words import NUMBERS, be, capital, counted, indefinite, pick, plural

Pair = tuple[Chat, Chat]  # the negative, and its positive
Likeness = Callable[[str, list[str]], np.ndarray]  # from 0 to 1, of one name to each of others

_ASK_PRESENCE = (
    "{Be} there {a} in the image?",
    "Can you see {a}?",
    "Does this picture show {a}?",
    "Do you spot {a} here?",
)
_MIN_LIKENESS = 0.52
_OPPOSITES = {"left": "right", "right": "left", "higher": "lower", "lower": "higher"}


def absent(record: Record, rng: np.random.Generator) -> Iterator[Pair]:
    for missing, name in zip(shuffled(_surely_absent(record), rng), _present(record, rng), strict=False):
        wording = pick(rng, _ASK_PRESENCE)
        yield presence(record, missing, wording), presence(record, name, wording)


def near_miss(record: Record, rng: np.random.Generator, likeness: Likeness) -> Iterator[Pair]:
    """Ask for an absent class that resembles a present one."""
    candidates = _surely_absent(record)
    for name in _present(record, rng) if candidates else []:
        scores = likeness(name, candidates)
        close = [candidates[i] for i in np.argsort(-scores)[:3] if scores[i] >= _MIN_LIKENESS]
        if close:
            missing, wording, indices = pick(rng, close), pick(rng, _ASK_PRESENCE), objects_by_name(record)[name]
            answer: list[Piece] = [f"No, I see no {missing}, but I do see ", (_some(record, name), indices), "."]
            yield new_chat([new_exchange(_ask(wording, missing), answer)]), presence(record, name, wording)


def false_premise(record: Record, rng: np.random.Generator) -> Iterator[Pair]:
    """A wrong number or a wrong side, which the answer corrects."""
    pairs = [_wrong_number(name, indices, rng) for name, indices in countable_names(record) if len(indices) > 1]
    for (first, subject), (second, other), place in list(placed_pairs(record, rng))[:2]:
        verb = be(record["objects"][first]["name"] or "")
        truth: list[Piece] = [(subject, [first]), f" {verb} {place} ", (other, [second]), "."]
        wrong = " ".join(_OPPOSITES.get(word, word) for word in place.split())
        wording = pick(rng, ["{} {} {} {}, correct?", "{} {} {} {}. Show me."])
        negative, positive = (
            new_chat([new_exchange(wording.format(capital(subject), verb, claim, other), [verdict, *truth])])
            for claim, verdict in ((wrong, "No, "), (place, "Yes, "))
        )
        pairs.append((negative, positive))
    yield from shuffled(pairs, rng)


def presence(record: Record, name: str, wording: str) -> Chat:
    indices = objects_by_name(record).get(name)
    answer: list[Piece] = ["Yes, I see ", (_some(record, name), indices), "."] if indices else [f"No, I see no {name}."]
    return new_chat([new_exchange(_ask(wording, name), answer)], grounded=True)


def pick_wording(rng: np.random.Generator) -> str:
    return pick(rng, _ASK_PRESENCE)


def _wrong_number(name: str, indices: list[int], rng: np.random.Generator) -> Pair:
    count, things = len(indices), plural(name)
    wrong = pick(rng, [number for number in range(2, len(NUMBERS)) if 0 < abs(number - count) <= 2])
    wording, found = (
        pick(rng, ["Point out the {} {}.", "Where are the {} {}?"]),
        (f"{NUMBERS[count]} {things}", indices),
    )
    negative = new_exchange(wording.format(NUMBERS[wrong], things), ["There are ", found, f", not {NUMBERS[wrong]}."])
    return new_chat([negative]), new_chat(
        [new_exchange(wording.format(NUMBERS[count], things), ["Here are the ", found, "."])]
    )


def _ask(wording: str, name: str) -> str:
    return wording.format(a=indefinite(name), Be=capital(be(name)))


def _some(record: Record, name: str) -> str:
    count = len(objects_by_name(record)[name])
    return counted(name, count) if count == 1 or name in dict(countable_names(record)) else f"some {plural(name)}"


def _present(record: Record, rng: np.random.Generator) -> list[str]:
    named = objects_by_name(record)
    return shuffled([name for name, indices in named.items() if any(is_noticeable(record, i) for i in indices)], rng)


def _surely_absent(record: Record) -> list[str]:
    """Labels miss things. A name that a caption says is not called absent."""
    said = {name for caption in record["captions"] for _, name, _ in find_nouns(caption, record)}
    return [name for name in record["absent"] if name not in said]
