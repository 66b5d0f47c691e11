"""English for class names: articles, plurals, numbers, and the other nouns that people use for them."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_UNCOUNTED = {"broccoli", "luggage", "furniture", "grass", "water", "hair", "food", "bread", "rice", "lettuce"}
_OTHER_NOUNS = {
    "person": "man, woman, boy, girl, child, kid, guy, lady, baby, player, skier, surfer, snowboarder, skateboarder",
    "bicycle": "bike",
    "motorcycle": "motorbike, motor bike, dirt bike, scooter",
    "airplane": "plane, jet, aircraft, airliner",
    "couch": "sofa",
    "tv": "television",
    "cell phone": "phone, cellphone, smartphone",
    "dining table": "table",
    "sports ball": "ball",
    "tennis racket": "racket, racquet, tennis racquet",
    "baseball bat": "bat",
    "refrigerator": "fridge",
    "fire hydrant": "hydrant",
    "donut": "doughnut",
    "dog": "puppy",
    "cat": "kitten",
    "cup": "mug",
    "surfboard": "surf board",
    "skateboard": "skate board",
    "hot dog": "hotdog",
    "handbag": "purse",
    "remote": "remote control",
}


@cache
def _grammar() -> Any:
    import inflect  # slow to import

    return inflect.engine()


def is_countable(name: str) -> bool:
    """False for names such as skis and broccoli."""
    return name.lower() not in _UNCOUNTED and not re.search(r"(?<![su])s$|\)$", name)


@cache
def plural(name: str) -> str:
    if not is_countable(name):
        return name
    start, _, noun = name.rpartition(" ")
    return f"{start} {_grammar().plural_noun(noun)}".strip()


@cache
def indefinite(name: str) -> str:
    return _grammar().a(name) if is_countable(name) else f"some {name}"


def counted(name: str, count: int) -> str:
    """A dog, three dogs, or many dogs."""
    if count == 1 or not is_countable(name):
        return indefinite(name)
    return f"{NUMBERS[count] if count < len(NUMBERS) else 'many'} {plural(name)}"


def be(name: str, count: int = 1) -> str:
    return "are" if (count > 1 and is_countable(name)) or re.search(r"(?<![su])s$", name) else "is"


@cache
def nouns_for(name: str) -> dict[str, bool]:
    """Each lower-case way to say `name`, and whether it is plural."""
    singulars = [name.lower(), *filter(None, _OTHER_NOUNS.get(name.lower(), "").split(", "))]
    return {plural(noun): True for noun in singulars} | dict.fromkeys(singulars, False)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def pick(rng: np.random.Generator, options: Sequence[Any]) -> Any:
    return options[int(rng.integers(len(options)))]
