"""The process group: starting it, and the few things that ranks must agree on."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from deixis.model.errors import DeixisError

Result = TypeVar("Result")
_SLURM_NAMES = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}


class Stopped(SystemExit):
    """All ranks have agreed to stop, and have saved. The status tells a script that the work is not finished."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def process_group() -> Iterator[None]:
    """Join the launcher's ranks. Without a launcher, this process is the only one."""
    if "RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        if "MASTER_ADDR" not in os.environ:
            raise DeixisError("under srun, export MASTER_ADDR as the name of the job's first node")
        os.environ.update({ours: os.environ[theirs] for ours, theirs in _SLURM_NAMES.items()})
        os.environ.setdefault("MASTER_PORT", "29500")
    if "RANK" not in os.environ:
        os.environ.update(
            RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
        )
    if torch.cuda.is_available():
        if torch.cuda.device_count() == 1:  # as when Slurm shows each task its own GPU alone
            os.environ["LOCAL_RANK"] = "0"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        neighbours = int(os.environ.get("LOCAL_SIZE", 1))
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # On a CPU DeepSpeed would first compile an all-reduce that only its inference uses, and need a C++ compiler.
    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(verbose=False)
    try:
        yield
    except Stopped:
        _leave()
        raise
    # Not after a failure: the other ranks may be inside a collective, and the launcher ends them.
    _leave()


def _leave() -> None:
    _patient_group.cache_clear()
    dist.destroy_process_group()


@cache
def _patient_group() -> Any:
    """Preparing data or fetching a model can outlast the ten minutes after which a collective counts as hung."""
    return dist.new_group(timeout=timedelta(hours=12))


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def rank() -> int:
    return dist.get_rank()


def count() -> int:
    return dist.get_world_size()


def is_first() -> bool:
    return not dist.is_initialized() or rank() == 0


def say(message: str) -> None:
    if is_first():
        print(message, file=sys.stderr, flush=True)


def on_first(work: Callable[[], Result]) -> Result:
    """Do `work` on rank 0 while the others wait. All get its result, and all stop if the user made a mistake."""
    outcome: list[Any] = [None]
    group = _patient_group()
    if is_first():
        try:
            outcome[0] = work()
        except DeixisError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0, group=group)
    if isinstance(outcome[0], DeixisError):
        fail(str(outcome[0]))
    return outcome[0]


def fail(message: str) -> NoReturn:
    """For all ranks to call. Only the first says why."""
    raise DeixisError(message) if is_first() else SystemExit(1)


def gather(item: Result) -> list[Result]:
    items: list[Any] = [None] * count()
    dist.all_gather_object(items, item)
    return items


def total(values: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(values)
    return values
