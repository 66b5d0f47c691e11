"""A run's folder: who may write to it, what each stage was started with, and where its results are."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from deixis.model.errors import DeixisError
from deixis.model.files import read_json, read_versioned_json, remove_drafts, require_free, write_json
from deixis.train.recipe import STAGES, Stage, folder_name

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.base, self.data, self.cache = self.path / "base", self.path / "data", self.path / "cache"
        self.field = self.stage("field") / "field"
        self._marker = self.path / "run.json"
        self._lock = FileLock(self.path / ".lock")

    def claim(self) -> None:
        """Make the folder or take it over. It is this process's until `release`, or until the process ends."""
        if not self._marker.exists():
            require_free(self.path)
            write_json(self._marker, {"format_version": FORMAT_VERSION})
        self.check()
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise DeixisError(f"{self.path}: another run is writing to this folder") from None
        for folder in (self.path, self.base, self.data, *map(self.stage, STAGES)):
            remove_drafts(folder)

    def release(self) -> None:
        self._lock.release()

    def check(self) -> None:
        if not self._marker.exists():
            raise DeixisError(f"{self.path}: not a run, as it has no {self._marker.name}")
        read_versioned_json(self._marker, FORMAT_VERSION)

    def stage(self, stage: Stage) -> Path:
        return self.path / folder_name(stage)

    def model(self, stage: Stage) -> Path:
        """A stage's result. It exists once the stage has finished."""
        return self.stage(stage) / "model"

    def has_progress(self, stage: Stage) -> bool:
        return self.model(stage).exists() or any(self.stage(stage).glob("checkpoint-*"))

    def latest_model(self, before: Stage) -> Path | None:
        """The result of the last stage before `before` that has been run here."""
        for stage in reversed(STAGES[: STAGES.index(before)]):
            if self.model(stage).exists():
                return self.model(stage)
            if self.has_progress(stage):
                raise DeixisError(f"{self.stage(stage)} is unfinished; run that stage again to resume it")
        return None

    def settings(self, stage: Stage) -> dict[str, Any]:
        return read_json(self.stage(stage) / "settings.json")

    def hold_to(self, stage: Stage, settings: dict[str, Any], has_progress: bool) -> None:
        """Record what a stage starts with, or refuse to go on with anything else."""
        if not has_progress:
            write_json(self.stage(stage) / "settings.json", settings)
        elif changes := list(_differences(self.settings(stage), settings, "")):
            raise DeixisError(
                f"{self.stage(stage)} was started with other settings: {'; '.join(changes[:5])}. "
                "Use those, or another --out"
            )


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old}, and is now {new}"
