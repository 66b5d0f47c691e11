"""A stage's progress bar, JSON lines and TensorBoard events."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from deixis.data.loader import Fault
from deixis.model.drawing import save_picture
from deixis.model.files import write_text
from deixis.model.progress import progress_bar

_FAULTS_TOLD = 20  # the rest are in the log alone
_SHOWN = {
    "loss": "loss {:.3f}",
    "samples_per_second": "{:.1f} samples/s",
    "tokens_per_second": "{:.0f} tokens/s",
    "data_wait": "{:.0%} waiting",
    "peak_memory_gb": "{:.1f} GB",
    "utilisation": "{:.0%} of peak",
}


class StageLog:
    """For rank 0 alone."""

    def __init__(self, folder: Path, steps_done: int, steps: int) -> None:
        self._folder, self._lines = folder, folder / "log.jsonl"
        # Steps after the checkpoint, and its own validation, will be run and logged again.
        kept = (entry for entry in read_log(folder) if entry["step"] + (entry["kind"] == "validation") <= steps_done)
        write_text(self._lines, "".join(json.dumps(entry) + "\n" for entry in kept))
        self._told: set[str] = set()
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)
        self._bar = progress_bar(None, folder.name, total=steps, initial=steps_done, unit="step")

    def step(self, step: int, values: Mapping[str, float]) -> None:
        self._record(step, "train", values)
        shown = (form.format(values[name]) for name, form in _SHOWN.items() if name in values)
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
        self._bar.update()

    def faults(self, step: int, faults: Iterable[Fault]) -> None:
        for fault in faults:
            self._write({"step": step, "kind": "fault", **fault._asdict()})
            if fault.cause not in self._told and len(self._told) < _FAULTS_TOLD:
                self._told.add(fault.cause)
                self._bar.write(f"{'skipped' if fault.samples else 'shortened'}: {fault.cause}", sys.stderr)

    def validation(self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image.Image]) -> None:
        self._record(step, "validation", values)
        for name, picture in pictures.items():
            save_picture(picture, self._folder / "pictures" / f"step-{step:08d}-{name}.jpg")
            self._board.add_image(name, np.asarray(picture), step, dataformats="HWC")
        scores = ", ".join(f"{name} {value:.3f}" for name, value in values.items())
        self._bar.write(f"{self._folder.name}: validation at step {step}: {scores}", sys.stderr)

    def close(self) -> None:
        self._bar.close()
        self._board.close()

    def _record(self, step: int, kind: str, values: Mapping[str, float]) -> None:
        self._write({"step": step, "kind": kind, "time": round(time.time(), 1), **values})
        for name, value in values.items():
            self._board.add_scalar(f"{kind}/{name}", value, step)

    def _write(self, entry: Mapping[str, Any]) -> None:
        with self._lines.open("a") as file:
            file.write(json.dumps(entry) + "\n")


def read_log(folder: Path) -> Iterator[dict[str, Any]]:
    path = folder / "log.jsonl"
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a kill or a power loss cut it short
            yield json.loads(line)
