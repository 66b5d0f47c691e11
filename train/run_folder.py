"""A run's folder: who may write to it, what each stage was started with, and where its results are."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from deixis.model.companions import COMPANIONS, Companion
from deixis.model.errors import DeixisError
from deixis.model.files import read_json, read_versioned_json, remove_drafts, require_free, write_json
from deixis.train.recipe import STAGES, Stage, folder_name

Job = Stage | Companion
JOBS: tuple[Job, ...] = (*STAGES, *COMPANIONS)
FORMAT_VERSION = 1
_LOCK_SECONDS = 6  # the data loaders of a killed run hold its lock until they notice, which takes up to five


def job_name(job: Job) -> str:
    """The name of its entry file, and of its folder in a run."""
    return job if job == "recognizer" or job == "captioner" else folder_name(job)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.base, self.data, self.cache = self.path / "base", self.path / "data", self.path / "cache"
        self.field = self.stage("field") / "field"
        self.holder = self.stage("recognizer") / "holder"  # base models alone, if no other model is to hold it
        self._marker = self.path / "run.json"
        self._lock = FileLock(self.path / ".lock")

    def claim(self) -> None:
        """Make the folder or take it over. It is this process's until `release`, or until the process ends."""
        if not self.exists():
            require_free(self.path)
            write_json(self._marker, {"format_version": FORMAT_VERSION})
        self.check()
        try:
            self._lock.acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise DeixisError(f"{self.path}: another run is writing to this folder") from None
        for folder in (self.path, self.base, self.data, *map(self.stage, JOBS), *self.cache.glob("*/")):
            remove_drafts(folder)

    def release(self) -> None:
        self._lock.release()

    def exists(self) -> bool:
        return self._marker.exists()

    def check(self) -> None:
        if not self.exists():
            raise DeixisError(f"{self.path}: not a run, as it has no {self._marker.name}")
        read_versioned_json(self._marker, FORMAT_VERSION)

    def stage(self, stage: Job) -> Path:
        return self.path / job_name(stage)

    def model(self, stage: Job) -> Path:
        """A stage's result. It exists once the stage has finished."""
        return self.stage(stage) / "model"

    def has_progress(self, stage: Job) -> bool:
        return self.model(stage).exists() or any(self.stage(stage).glob("checkpoint-*"))

    def latest_model(self, before: Stage) -> Path | None:
        """The result of the last stage before `before` that has been run here."""
        for stage in reversed(STAGES[: STAGES.index(before)]):
            if self.model(stage).exists():
                return self.model(stage)
            if self.has_progress(stage):
                raise DeixisError(f"{self.stage(stage)} is unfinished; run that stage again to resume it")
        return None

    def settings(self, stage: Job) -> dict[str, Any]:
        return read_json(self.stage(stage) / "settings.json")

    def hold_to(self, stage: Job, settings: dict[str, Any], has_progress: bool) -> None:
        """Record what a stage starts with, or refuse to go on with anything else."""
        if not has_progress:
            write_json(self.stage(stage) / "settings.json", settings)
            return
        old = self.settings(stage)
        # The fingerprint decides, since a file may be renamed. Its parts, where they were recorded, say what changed.
        is_explained = "data_parts" in old and old["data"] != settings["data"]
        unsaid = {"data" if is_explained else "data_parts": None}
        changes = list(_differences(old | unsaid, settings | unsaid, ""))
        changes = changes or list(_differences(old.get("data"), settings.get("data"), "data"))
        if changes:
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
