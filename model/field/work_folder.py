"""The finished steps of a build, each under a hash of all that it depends on, so that none is done twice."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from deixis.model.files import atomic_folder, read_json, read_versioned_json, require_free, write_json
from deixis.model.progress import progress_bar
from deixis.model.tensors import TensorReader, write_tensors

_VERSION = 2  # part of every hash: raise it when a step would give something else
# Does jobs that leave their results in a work folder, and returns when all are done, by whichever rank.
Share = Callable[[str, Sequence[Callable[[], object]]], None]


def alone(title: str, jobs: Sequence[Callable[[], object]], quiet: bool = False) -> None:
    for job in progress_bar(jobs, title, unit="view", disable=quiet or len(jobs) < 2):
        job()


def digest(*inputs: Any) -> str:
    """Of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps([_VERSION, *inputs], sort_keys=True).encode())


class WorkFolder:
    """It is made when first needed, and may be deleted whenever no build is running."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def beside(cls, field: Path) -> "WorkFolder":
        field = field.resolve()
        return cls(field.with_name(f"{field.name}.work"))

    def claim(self) -> None:
        marker = self.path / "field_work.json"
        if not marker.exists():
            require_free(self.path)
            write_json(marker, {"format_version": 1})
        read_versioned_json(marker, 1)

    def place(self, step: str, inputs: Any) -> Path:
        self.claim()
        return self.path / step / digest(inputs)

    def folder(self, step: str, inputs: Any, fill: Callable[[Path], object]) -> Path:
        if not (place := self.place(step, inputs)).exists():
            with atomic_folder(place) as draft:
                fill(draft)
        return place

    def tensors(self, step: str, inputs: Any, compute: Callable[[], Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
        return TensorReader(self.folder(step, inputs, lambda into: write_tensors(into, step, compute().items())), step)

    def json(self, step: str, inputs: Any, compute: Callable[[], Any]) -> Any:
        if not (path := self.place(step, inputs).with_suffix(".json")).exists():
            write_json(path, compute())
        return read_json(path)
