"""Getting a model's answers: image by image, shared among ranks, and kept on disk as they come."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deixis.data.images import open_record_image
from deixis.data.synthesis.journal import Journal
from deixis.eval.answers import Row
from deixis.eval.cases import Case, by_image
from deixis.model.errors import DeixisError, blame
from deixis.model.progress import progress_bar

if TYPE_CHECKING:
    from accelerate import PartialState

    from deixis.eval.subjects import Subject


@dataclass(frozen=True)
class Collected:
    rows: dict[str, Row]  # by the case's key
    seconds: float  # spent on answering, over all ranks and attempts
    resumed: int  # images that an earlier attempt had answered


@contextmanager
def joined_ranks() -> Iterator["PartialState"]:
    """Those of `accelerate launch` or `torchrun`. Without a launcher, this process is the only one."""
    import torch
    from accelerate import PartialState

    # Ranks meet only at the start and the end, and one may have far more left to do than another.
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(days=7))
    yield state
    if state.num_processes > 1:
        state.destroy_process_group()


def collect(subject: "Subject", cases: Sequence[Case], folder: Path, state: "PartialState") -> Collected:
    """An image's questions are always asked together, so its answers depend on neither ranks nor resuming."""
    with state.main_process_first():  # opening a journal drops a line that a kill cut short
        done = _read_journals(folder)
    state.wait_for_everyone()
    groups = by_image(cases)
    own = [group for group in groups if group[0].key not in done][state.process_index :: state.num_processes]
    if own:
        ask, journal = subject.load(), Journal(folder / f"rank-{state.process_index}.jsonl", "first")
        for group in progress_bar(own, "answer", unit="image", disable=not state.is_main_process):
            started = time.perf_counter()
            with blame(group[0].record["origin"]):
                image = open_record_image(group[0].record)
                assert image
                rows = ask(image, group)
            journal.add({"first": group[0].key, "seconds": time.perf_counter() - started, "rows": rows})
    state.wait_for_everyone()

    entries = _read_journals(folder)
    if any(group[0].key not in entries for group in groups):
        raise DeixisError(f"{folder}: another rank's answers are not here; --out is a folder that all machines share")
    answered = (zip(group, entries[group[0].key]["rows"], strict=True) for group in groups)
    by_key = {case.key: row for pairs in answered for case, row in pairs}
    return Collected(by_key, sum(entry["seconds"] for entry in entries.values()), len(done))


def _read_journals(folder: Path) -> dict[str, Any]:
    journals = (Journal(path, "first") for path in sorted(folder.glob("rank-*.jsonl")))
    return {key: entry for journal in journals for key, entry in journal.entries.items()}
