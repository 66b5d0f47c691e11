"""Requests to stop, which a training loop honours at the end of a step."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import psutil

_LAUNCHER = "deepspeed.launcher.launch"


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields whether this rank has been asked to stop. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    earlier = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda: bool(received) or _is_orphaned()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _deepspeed_command() -> psutil.Process | None:
    try:
        launcher = psutil.Process().parent()
        return launcher.parent() if launcher and _LAUNCHER in launcher.cmdline() else None
    except psutil.Error:  # the parent has gone, or is another user's
        return None


# The `deepspeed` command dies of SIGTERM without passing it on, so its ranks watch for its end.
_COMMAND = _deepspeed_command()


def _is_orphaned() -> bool:
    return _COMMAND is not None and _deepspeed_command() != _COMMAND
