"""Mistakes that a user can correct."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

_EXTRA_OF_MODULE = {
    "datasets": "train",
    "deepspeed": "train",
    "psutil": "train",
    "skimage": "train",
    "tensorboard": "train",
    "inflect": "train",
    "HanTa": "train",
    "pyarrow": "train",
    "accelerate": "eval",
    "cv2": "field",
    "pycocoevalcap": "eval",
    "openai": "synthesis",
    "sentence_transformers": "field",
    "plyfile": "field",
    "pycolmap": "field",
    "viser": "field",
    "gsplat": "gsplat",
    "flash_attn": "flash",
    "fastapi": "web",
    "starlette": "web",
    "uvicorn": "web",
    "supervision": "supervision",
}


class DeixisError(ValueError):
    """Bad input or settings. The message names the file, the record and the cause."""


class MissingExtraError(ModuleNotFoundError):
    """The message holds the command that installs it."""


@contextmanager
def blame(where: object) -> Iterator[None]:
    """Put `where` in front of the message of any `DeixisError` raised inside."""
    try:
        yield
    except DeixisError as error:
        raise DeixisError(f"{where}: {error}") from None


@contextmanager
def naming_extras() -> Iterator[None]:
    """An import inside that fails for want of an extra gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if isinstance(error, MissingExtraError) or error.name not in _EXTRA_OF_MODULE:
            raise
        raise _missing(error.name, [_EXTRA_OF_MODULE[error.name]]) from None


def require_extras(*extras: str) -> None:
    """For long jobs, which would otherwise find out late."""
    for module, extra in _EXTRA_OF_MODULE.items():
        if extra in extras and find_spec(module) is None:
            raise _missing(module, extras)


def _missing(module: str, extras: Sequence[str]) -> MissingExtraError:
    # This Python's pip reads the extras from the Deixis that it has. Another would look for that name on an index.
    command = f'{shlex.quote(sys.executable)} -m pip install "deixis[{",".join(extras)}]"'
    return MissingExtraError(f"{module} is missing; install it with: {command}", name=module)


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """For entry points: one line and a non-zero status instead of a traceback."""
    try:
        with naming_extras():
            yield
    except (DeixisError, MissingExtraError, OSError) as error:
        sys.exit(f"error: {error}")
