"""Finding the likeliest labels. A path is the tokens of a label so far, and its probability is their product."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from deixis.model.label_rows import MAX_LABEL_TOKENS
from deixis.model.results import Label

Path = tuple[int, ...]
_MAX_ROUNDS = 2 * MAX_LABEL_TOKENS  # an untrained model is so unsure that it would go on for ever


class Speller(Protocol):
    """What a search asks of the model, for one image or region."""

    def first_tokens(self, count: int) -> list[tuple[int, float]]:
        """The likeliest, with their probabilities."""

    def read(self, paths: Sequence[Path]) -> tuple[Tensor, list[float]]:
        """In one pass, each path's state and the probability that the label ends there."""

    def next_tokens(self, states: Tensor, count: int) -> list[list[tuple[int, float]]]:
        """The likeliest after each state, with their probabilities given that the label goes on."""

    def spell(self, path: Path) -> str:
        """Empty if it is no label."""


def one_shot(speller: Speller, top_k: int) -> list[Label]:
    """The likeliest open paths all take a token in each pass. A path may both end and fork, so labels can share
    their first tokens. It stops when no open path is as likely as the last of the best labels."""
    width, found = 2 * top_k, dict[str, Label]()
    open_paths: list[tuple[float, Path]] = [(chance, (token,)) for token, chance in speller.first_tokens(2 * width)]
    bar = 0.0
    for _ in range(_MAX_ROUNDS):
        open_paths = sorted((one for one in open_paths if one[0] > bar), reverse=True)
        taken, open_paths = open_paths[:width], open_paths[width:]
        if not taken:
            break
        states, ends = speller.read([path for _, path in taken])
        for (chance, path), end in zip(taken, ends, strict=True):
            text = speller.spell(path)
            if text and chance * end >= found.get(text.casefold(), Label("", 0)).score:
                found[text.casefold()] = Label(text, chance * end)
        if len(found) >= top_k:
            bar = heapq.nlargest(top_k, (label.score for label in found.values()))[-1]
        going = {
            index: (chance * (1 - end), path)
            for index, ((chance, path), end) in enumerate(zip(taken, ends, strict=True))
            if chance * (1 - end) > bar and len(path) < MAX_LABEL_TOKENS
        }
        followers = speller.next_tokens(states[list(going)], width) if going else []
        for (chance, path), tokens in zip(going.values(), followers, strict=True):
            open_paths += [(chance * share, (*path, token)) for token, share in tokens]
    return _best_first(found, top_k)


def one_by_one(speller: Speller, top_k: int, beams: int) -> list[Label]:
    """A beam search for each label in turn; with one beam, it is greedy. So that none comes twice, a path loses
    the probability of the labels that were found along it."""
    found, spent, given = dict[str, Label](), defaultdict[Path, float](float), set[Path]()
    first: list[tuple[float, Path]] = [(chance, (token,)) for token, chance in speller.first_tokens(2 * top_k + beams)]
    for _ in range(2 * top_k):  # some paths spell nothing new
        if len(found) == top_k or not (best := _beam_search(speller, first, beams, spent, given)):
            break
        chance, path = best
        given.add(path)
        for length in range(len(path)):
            spent[path[: length + 1]] += chance
        if text := speller.spell(path):
            found.setdefault(text.casefold(), Label(text, chance))
    return _best_first(found, top_k)


def _beam_search(
    speller: Speller, first: list[tuple[float, Path]], beams: int, spent: dict[Path, float], given: set[Path]
) -> tuple[float, Path] | None:
    def left(one: tuple[float, Path]) -> float:
        return one[0] - spent.get(one[1], 0)

    ended: list[tuple[float, Path]] = []
    beam = heapq.nlargest(beams, first, key=left)
    while beam:
        states, ends = speller.read([path for _, path in beam])
        followers = speller.next_tokens(states, beams + len(given))
        longer = []
        for (chance, path), end, tokens in zip(beam, ends, followers, strict=True):
            ended += [(chance * end, path)] * (path not in given)
            if len(path) < MAX_LABEL_TOKENS:
                longer += [(chance * (1 - end) * share, (*path, token)) for token, share in tokens]
        bar = max(ended)[0] if ended else 0
        beam = [one for one in heapq.nlargest(beams, longer, key=left) if left(one) > bar]
    return max(ended, default=None)


def _best_first(found: dict[str, Label], top_k: int) -> list[Label]:
    return sorted(found.values(), key=lambda label: -label.score)[:top_k]
