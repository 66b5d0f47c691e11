"""The one thread that decodes images and runs the model. Requests take turns, and the server stays responsive."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from deixis.model.errors import DeixisError

Result = TypeVar("Result")
OnText = Callable[[str], None]


class _AbandonedError(Exception):
    """Ends an answer that nobody is reading."""


def explain(error: Exception) -> tuple[str, int]:
    """The message for the client, and the status."""
    if isinstance(error, DeixisError):
        return str(error), 400
    return "the server failed; the cause is in its log", 500


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "model")

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work))

    async def stream(self, work: Callable[[OnText], dict[str, Any]]) -> AsyncIterator[Any]:
        """Each text that `work` reports, and last its result or its exception.

        An exception before any text is raised here instead, while the response can still get an error's status.
        """
        loop, events, abandoned = asyncio.get_running_loop(), asyncio.Queue[Any](), threading.Event()

        def on_text(text: str) -> None:
            if abandoned.is_set():
                raise _AbandonedError
            loop.call_soon_threadsafe(events.put_nowait, text)

        def run() -> None:
            outcome: Any
            try:
                outcome = work(on_text)
            except _AbandonedError:
                return
            except Exception as error:
                outcome = error
            loop.call_soon_threadsafe(events.put_nowait, outcome)

        async def follow(event: Any) -> AsyncIterator[Any]:
            try:
                while isinstance(event, str):
                    yield event
                    event = await events.get()
                if isinstance(event, Exception) and not isinstance(event, DeixisError):
                    logging.getLogger("uvicorn.error").error("An answer failed", exc_info=event)
                yield event
            finally:
                abandoned.set()

        self._thread.submit(run)
        if isinstance(first := await events.get(), Exception):
            raise first
        return follow(first)
