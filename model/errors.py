"""The one exception for mistakes that a user can correct."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_EXTRA_OF_MODULE = {
    "datasets": "train",
    "deepspeed": "train",
    "pycocotools": "train",
    "skimage": "train",
    "tensorboard": "train",
    "inflect": "train",
    "pyarrow": "train",
    "accelerate": "eval",
    "cv2": "eval",
    "pycocoevalcap": "eval",
    "openai": "synthesis",
    "sentence_transformers": "field",
    "plyfile": "field",
    "pycolmap": "field",
    "viser": "field",
    "gsplat": "gsplat",
    "flash_attn": "flash",
}


class DeixisError(ValueError):
    """Bad input or settings. The message names the file, the record and the cause."""


@contextmanager
def blame(where: object) -> Iterator[None]:
    """Put `where` in front of the message of any `DeixisError` raised inside."""
    try:
        yield
    except DeixisError as error:
        raise DeixisError(f"{where}: {error}") from None


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """For entry points: one line and a non-zero status instead of a traceback."""
    try:
        yield
    except (DeixisError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_OF_MODULE:
            raise
        sys.exit(
            f'error: {error.name} is missing; in the checkout, run pip install ".[{_EXTRA_OF_MODULE[error.name]}]"'
        )
