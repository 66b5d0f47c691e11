"""The process group: starting it, and the few things that ranks must agree on."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deixis.model.errors import DeixisError

Result = TypeVar("Result")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def process_group() -> Iterator[None]:
    """Join the launcher's ranks. Without a launcher, this process is the only one."""
    if "RANK" not in os.environ:
        os.environ.update(
            RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
        )
    if torch.cuda.is_available():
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
    yield
    # Not after a failure: the other ranks may be inside a collective, and the launcher ends them.
    dist.destroy_process_group()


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
    if is_first():
        try:
            outcome[0] = work()
        except DeixisError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], DeixisError):
        raise outcome[0] if is_first() else SystemExit(1)
    return outcome[0]


def gather(item: Result) -> list[Result]:
    items: list[Any] = [None] * count()
    dist.all_gather_object(items, item)
    return items


def total(values: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(values)
    return values
