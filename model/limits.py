"""The sizes past which input is refused, before any work is spent on it."""

from collections.abc import Sized
from pathlib import Path

from deixis.model.errors import DeixisError

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 2**30
MAX_SETTINGS_BYTES = 2**26  # of the JSON that describes a checkpoint, a run or a field
MAX_PER_CALL = 4096  # regions, marks, phrases or questions
MAX_STROKE_POINTS = 100_000
MAX_QUERY_CHARACTERS = 10_000
CHARACTERS_A_TOKEN = 100  # more than any text has on average, so a longer one need not be tokenized to be refused


def require_few(items: Sized, what: str, limit: int = MAX_PER_CALL) -> None:
    if len(items) > limit:
        raise DeixisError(f"{len(items):,} {what} are more than the limit of {limit:,}")


def require_small(path: Path, limit: int) -> None:
    if path.is_file() and (size := path.stat().st_size) > limit:
        raise DeixisError(f"its {size:,} bytes are more than the limit of {limit:,}")


def require_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise DeixisError(f"an image has 1 to {MAX_PIXELS:,} pixels, not {width} x {height}")
