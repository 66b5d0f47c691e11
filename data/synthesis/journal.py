"""Answers that cost time or money, kept on disk as they arrive so that none is asked for twice."""

import json
import threading
from pathlib import Path
from typing import Any

from deixis.model.errors import DeixisError


class Journal:
    """A JSON lines file whose entries are told apart by `key`."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self._key, self._lock = path, key, threading.Lock()
        self.entries: dict[str, dict[str, Any]] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(iter(file.readline, b""), start=1):
                if not line.endswith(b"\n"):  # the process was killed in the middle of it
                    file.truncate(file.tell() - len(line))
                elif line.strip():
                    try:
                        entry = json.loads(line)
                        self.entries[str(entry[key])] = entry
                    except (ValueError, KeyError, TypeError):
                        raise DeixisError(f"{path}: line {number} is damaged; remove it to go on") from None

    def add(self, entry: dict[str, Any]) -> None:
        with self._lock, self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
            self.entries[str(entry[self._key])] = entry
