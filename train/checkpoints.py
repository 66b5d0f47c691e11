"""Which of a stage's checkpoints are whole, and which are kept."""

from contextlib import suppress
from pathlib import Path

from pydantic import RootModel

from deixis.model.checkpoint import WEIGHTS
from deixis.model.config import Settings, parse
from deixis.model.errors import DeixisError
from deixis.model.files import hash_files, read_json, remove_folder, write_json
from deixis.model.tensors import TensorReader
from deixis.train import ranks

MOMENTS = ("exp_avg", "exp_avg_sq")
PROGRESS, _CHECKSUMS = "progress.json", "checksums.json"
_KEPT = 2  # so that one is left if the newest is damaged


class Progress(Settings):
    """Before the validation that may follow the last step done."""

    steps_done: int = 0
    best_step: int | None = None
    best_score: float | None = None
    skipped_samples: int = 0


def read_progress(checkpoint: Path) -> Progress:
    return parse(Progress, read_json(checkpoint / PROGRESS), checkpoint / PROGRESS)


def best_model(stage: Path, step: int) -> Path:
    return stage / f"best-{step:08d}"


def write_checksums(checkpoint: Path) -> None:
    write_json(checkpoint / _CHECKSUMS, _checksums(checkpoint))


def newest_whole(stage: Path) -> Path | None:
    """Newer ones that are damaged are renamed. If all are damaged, the user must choose to start again."""
    damaged: dict[Path, DeixisError] = {}
    for checkpoint in _newest_first(stage):
        try:
            _verify(checkpoint)
        except DeixisError as error:
            damaged[checkpoint] = error
            continue
        for folder, cause in damaged.items():
            remove_folder(aside := folder.with_name(f"damaged-{folder.name}"))
            folder.rename(aside)
            ranks.say(f"{cause}; going back to {checkpoint.name}")
        return checkpoint
    if damaged:
        cause = next(iter(damaged.values()))
        raise DeixisError(f"{cause}, and no older checkpoint is whole. To start the stage again, delete {stage}")
    return None


def prune(stage: Path, kept: int = _KEPT) -> None:
    """Remove all but the newest checkpoints, and the best models that those do not refer to."""
    wanted = set(_newest_first(stage)[:kept])
    for checkpoint in list(wanted):
        with suppress(DeixisError):
            wanted.add(best_model(stage, read_progress(checkpoint).best_step or 0))
    for folder in [*_newest_first(stage), *stage.glob("best-*")]:
        if folder not in wanted:
            remove_folder(folder)


def _newest_first(stage: Path) -> list[Path]:
    return sorted(stage.glob("checkpoint-*"), reverse=True)


def _checksums(checkpoint: Path) -> dict[str, str]:
    return {path.name: hash_files([path]) for path in [*checkpoint.glob("*.safetensors"), checkpoint / PROGRESS]}


def _verify(checkpoint: Path) -> None:
    read_progress(checkpoint)
    names = [set(TensorReader(checkpoint, stem)) for stem in (WEIGHTS, *MOMENTS)]
    if not names[0] or any(other != names[0] for other in names):
        raise DeixisError(f"{checkpoint}: some of its tensors are missing")
    if (checkpoint / _CHECKSUMS).exists():  # those of release 0.1 have none
        stored = parse(RootModel[dict[str, str]], read_json(checkpoint / _CHECKSUMS), checkpoint / _CHECKSUMS).root
        if wrong := stored.items() ^ _checksums(checkpoint).items():
            raise DeixisError(f"{checkpoint / min(wrong)[0]}: the file is not as it was written")
