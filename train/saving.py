"""Writing and reading a stage's checkpoints and models. Nothing in them depends on the number of ranks."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from deixis.model.checkpoint import WEIGHTS, Manifest, write_manifest
from deixis.model.files import atomic_folder, write_json
from deixis.model.tensors import TensorReader, write_tensors
from deixis.train import ranks
from deixis.train.checkpoints import MOMENTS, PROGRESS, Progress, prune, read_progress, write_checksums
from deixis.train.sharding import ShardedEngine


def save_checkpoint(engine: ShardedEngine, stage: Path, progress: Progress) -> None:
    tensors = {WEIGHTS: engine.gather(), **{moment: engine.gather(moment) for moment in MOMENTS}}
    _write(stage / f"checkpoint-{progress.steps_done:08d}", tensors, {PROGRESS: progress.model_dump()}, write_checksums)
    ranks.on_first(lambda: prune(stage))  # only now that the new one is whole


def resume(engine: ShardedEngine, checkpoint: Path) -> Progress:
    progress = read_progress(checkpoint)
    engine.restore_weights(TensorReader(checkpoint, WEIGHTS))
    engine.restore_moments({moment: TensorReader(checkpoint, moment) for moment in MOMENTS}, progress.steps_done)
    return progress


def save_model(
    engine: ShardedEngine,
    folder: Path,
    manifest: Manifest,
    earlier: Mapping[str, Tensor],
    notes: Mapping[str, Any],
    run: Path,
) -> None:
    """The engine's weights, with those of `earlier` stages that this one left frozen."""
    carried = ((name, earlier[name]) for name in earlier if name not in engine.parameters and ranks.is_first())
    _write(
        folder, {WEIGHTS: chain(engine.gather(), carried)}, notes, lambda draft: write_manifest(draft, manifest, run)
    )


def _write(
    folder: Path,
    tensors: Mapping[str, Iterable[tuple[str, Tensor]]],
    notes: Mapping[str, Any],
    finish: Callable[[Path], None],
) -> None:
    if ranks.is_first():
        with atomic_folder(folder) as draft:
            for stem, some in tensors.items():
                write_tensors(draft, stem, some)
            for name, content in notes.items():
                write_json(draft / name, content)
            finish(draft)
    else:
        deque(chain(*tensors.values()), maxlen=0)  # gathering needs every rank
    ranks.on_first(lambda: None)
