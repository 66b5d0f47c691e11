"""Progress bars with the time left, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """Redrawn rarely when it goes to a file."""
    return tqdm(
        items,
        description,
        mininterval=0.2 if sys.stderr.isatty() else 20,
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )
