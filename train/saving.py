"""Writing and reading a stage's checkpoints and models. Nothing in them depends on the number of ranks."""

import shutil
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from deixis.model.checkpoint import WEIGHTS, Manifest, write_manifest
from deixis.model.config import Settings, parse
from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder, read_json, write_json
from deixis.model.tensors import TensorReader, write_tensors
from deixis.train import ranks
from deixis.train.engine import MOMENTS, Engine


class Progress(Settings):
    steps_done: int = 0
    best_step: int | None = None
    best_score: float | None = None


def newest_checkpoint(stage: Path) -> Path | None:
    return max(stage.glob("checkpoint-*"), default=None)


def best_model(stage: Path, step: int) -> Path:
    return stage / f"best-{step:08d}"


def save_checkpoint(engine: Engine, stage: Path, progress: Progress) -> None:
    folder = stage / f"checkpoint-{progress.steps_done:08d}"
    tensors = {WEIGHTS: engine.gather(), **{moment: engine.gather(moment) for moment in MOMENTS}}
    _write(folder, tensors, {"progress.json": progress.model_dump()})
    # Only now that the new one is whole.
    if ranks.is_first():
        prune(stage, progress)


def prune(stage: Path, progress: Progress) -> None:
    """Remove the checkpoints and best models that `progress` does not refer to."""
    wanted = {stage / f"checkpoint-{progress.steps_done:08d}", best_model(stage, progress.best_step or 0)}
    for folder in {*stage.glob("checkpoint-*"), *stage.glob("best-*")} - wanted:
        shutil.rmtree(folder)


def resume(engine: Engine, checkpoint: Path) -> Progress:
    progress = parse(Progress, read_json(checkpoint / "progress.json"), checkpoint)
    moments = {moment: TensorReader(checkpoint, moment) for moment in MOMENTS}
    for moment, stored in moments.items():
        if missing := engine.parameters.keys() - set(stored):
            raise DeixisError(f"{checkpoint}: the optimizer's {moment} is missing for {min(missing)}")
    engine.restore_weights(TensorReader(checkpoint, WEIGHTS))
    engine.restore_moments(moments, progress.steps_done)
    return progress


def save_model(
    engine: Engine, folder: Path, manifest: Manifest, earlier: Mapping[str, Tensor], notes: Mapping[str, Any], run: Path
) -> None:
    """The engine's weights, with those of `earlier` stages that this one left frozen."""
    carried = ((name, earlier[name]) for name in earlier if name not in engine.parameters and ranks.is_first())
    _write(folder, {WEIGHTS: chain(engine.gather(), carried)}, notes, (manifest, run))


def _write(
    folder: Path,
    tensors: Mapping[str, Iterable[tuple[str, Tensor]]],
    notes: Mapping[str, Any],
    model: tuple[Manifest, Path] | None = None,
) -> None:
    if ranks.is_first():
        with atomic_folder(folder) as draft:
            for stem, some in tensors.items():
                write_tensors(draft, stem, some)
            for name, content in notes.items():
                write_json(draft / name, content)
            if model:
                write_manifest(draft, *model)
    else:
        deque(chain(*tensors.values()), maxlen=0)  # gathering needs every rank
    dist.barrier()
