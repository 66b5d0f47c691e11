"""A DeepSpeed engine for any network: optimizer steps, and its sharded state by parameter name."""

import gc
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import deepspeed
import numpy as np
import torch
import torch.nn.functional as F
from deepspeed import utils as zero
from torch import Tensor, nn

from deixis.data.feature_cache import FeatureCache
from deixis.data.loader import Fault
from deixis.model.errors import DeixisError
from deixis.train import ranks
from deixis.train.checkpoints import MOMENTS
from deixis.train.pacing import Plan
from deixis.train.recipe import EngineSettings
from deixis.train.speed import Speedometer


class NotFinite(DeixisError):
    """Raised on every rank. The weights must not be saved after it."""


class ShardedEngine(ABC):
    """A subclass places its network, sets `loader` and `speedometer`, and then calls `_start`."""

    counts: ClassVar[Sequence[str]]  # of a batch's work; `tokens` is among them
    loader: Any
    speedometer: Speedometer

    def __init__(self, network: Any, plan: Plan, settings: EngineSettings, cache: Path) -> None:
        self.network, self.plan, self.settings = network, plan, settings
        self._by_part = by_part = {part: network.parameters_of(part) for part in plan.rates}
        self.parameters = {name: one.requires_grad_() for some in by_part.values() for name, one in some.items()}
        self._trained_values = sum(parameter.numel() for parameter in self.parameters.values())
        self.cache = FeatureCache(cache, settings.cache_gb * 1e9, ranks.count())
        self._recomputed = 0

    def _start(self, objective: nn.Module, dtype: torch.dtype) -> None:
        """`objective` maps a batch to its summed losses."""
        plan = self.plan
        groups = [{"params": list(some.values()), "lr": plan.rates[part]} for part, some in self._by_part.items()]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=plan.recipe.weight_decay, fused=True)
        self._engine, *_ = deepspeed.initialize(
            model=objective, optimizer=self._optimizer, config=self._deepspeed_config(dtype)
        )
        # ZeRO-1 and 2 map optimizer state to parameters after the first group's first step, and so would miss the rest.
        for group in self._optimizer.param_groups:
            for shard in group["params"]:
                moments = {moment: torch.zeros_like(shard) for moment in MOMENTS}
                self._optimizer.state[shard] = {"step": shard.new_zeros(()), **moments}

    @abstractmethod
    def _count(self, batch: Any) -> Sequence[int]:
        """In the order of `counts`."""

    @abstractmethod
    def _weigh(self, loss: str) -> tuple[str, float]:
        """The count that it is divided by, and its weight."""

    def _blocks_to_recompute(self, batches: list[Any]) -> int:
        return 0

    def _recompute(self, blocks: int) -> None:  # noqa: B027
        """Called with the most that any rank has asked for."""

    def train(
        self, first: int, last: int, rate_factor: Callable[[int], float], left_out: Container[int] = ()
    ) -> Generator[tuple[dict[str, float], list[Fault]], None, None]:
        """Take the steps after `first` up to `last`, which count from 1. Gives each one's losses, counts and speed,
        and this rank's faults. Close it when done."""
        schedule, workers = self.plan.schedule, self.settings.workers
        workers = (4 if self.network.device.type == "cuda" else 0) if workers is None else workers
        self.speedometer.start()
        with closing(self.loader.steps(first, workers)) as steps:
            for done, step in zip(range(first + 1, last + 1), steps, strict=False):
                self.speedometer.loaded()
                batches, factor = ([], 0.0) if done in left_out else (step.batches, rate_factor(done - 1))
                values = self.step(batches, factor)
                samples = min(done * schedule.batch, schedule.samples)
                values |= self.speedometer.finish(samples - (done - 1) * schedule.batch, values)
                values |= {"samples": samples, "rate_factor": factor, "recomputed_blocks": self._recomputed}
                yield values, step.faults
                self.speedometer.start()

    def step(self, batches: list[Any], rate_factor: float) -> dict[str, float]:
        """One update from this rank's `batches`."""
        measured = self.measure(batches)
        for group, rate in zip(self._optimizer.param_groups, self.plan.rates.values(), strict=True):
            group["lr"] = rate * rate_factor
        self._engine.step()
        # DeepSpeed gives -1 for a norm that is not finite, or calls it an overflow and gives an old one.
        norm = math.nan if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())
        if not 0 <= norm < math.inf:
            raise _not_finite("gradient", batches)
        return measured | {"gradient_norm": norm}

    def measure(self, batches: list[Any]) -> dict[str, float]:
        """Each loss as a mean over all ranks' batches, and their counts. With gradients on, it accumulates them."""
        counts = torch.zeros(ranks.count(), len(self.counts) + 2, dtype=torch.long)
        mine = np.reshape([self._count(batch) for batch in batches], (-1, len(self.counts))).sum(0).tolist()
        counts[ranks.rank()] = torch.tensor([*mine, len(batches), self._blocks_to_recompute(batches)])
        counts = ranks.total(counts.to(self.network.device)).cpu()
        totals = dict(zip(self.counts, counts.sum(0).tolist(), strict=False))
        passes = max(1, int(counts[:, -2].max()))
        # Ranks agree, and never go back, since ZeRO-3 gathers weights in an order that it has learned.
        self._recomputed = max(self._recomputed, int(counts[:, -1].max()))
        self._recompute(self._recomputed)

        sums: dict[str, Tensor] = {}
        for batch in batches + [self.loader.empty_batch() for _ in range(passes - len(batches))]:
            means = {name: loss / max(1, totals[self._weigh(name)[0]]) for name, loss in self._engine(batch).items()}
            means["loss"] = torch.stack([self._weigh(name)[1] * mean for name, mean in means.items()]).sum()
            if torch.is_grad_enabled():
                # DeepSpeed averages gradients over ranks, and these are already shares of the whole.
                self._engine.backward(means["loss"] * ranks.count())
            sums = {name: sums.get(name, 0) + mean.detach() for name, mean in means.items()}

        losses = dict(zip(sums, ranks.total(torch.stack(list(sums.values()))).tolist(), strict=True))
        if not math.isfinite(losses["loss"]):
            raise _not_finite("loss", [] if sums["loss"].isfinite() else batches)
        return losses | totals

    def gather(self, moment: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """The trained weights in fp32, or one of their `MOMENTS`, one at a time. Every rank must read to the end."""
        for name, parameter in self.parameters.items():
            if moment:
                yield name, zero.safe_get_full_optimizer_state(parameter, moment)
            else:
                yield name, zero.safe_get_full_fp32_param(parameter)

    def restore_weights(self, stored: Mapping[str, Tensor]) -> None:
        """Give the optimizer the fp32 weights that the network, in bf16, holds only rounded."""
        for name in self.parameters.keys() & set(stored):
            self._scatter(self.parameters[name], stored[name], None)

    def restore_moments(self, stored: Mapping[str, Mapping[str, Tensor]], steps_done: int) -> None:
        self.step([], rate_factor=0)  # DeepSpeed exposes the optimizer's state only after a step
        for moment in MOMENTS:
            for name, parameter in self.parameters.items():
                self._scatter(parameter, stored[moment][name], moment)
        for state in self._optimizer.state.values():
            state["step"].fill_(steps_done)

    def close(self) -> None:
        self._engine.destroy()
        vars(self).clear()
        torch.compiler.reset()  # or the stages' variants would add up to its limit, past which it stops compiling
        gc.collect()
        torch.cuda.empty_cache()

    def _scatter(self, parameter: Tensor, value: Tensor, moment: str | None) -> None:
        if self.settings.zero == 3:
            # DeepSpeed's setter for whole tensors fails when their size is not a multiple of the ranks.
            value = F.pad(value.flatten(), (0, -value.numel() % ranks.count())).chunk(ranks.count())[ranks.rank()]
            set_weight, set_moment = zero.safe_set_local_fp32_param, zero.safe_set_local_optimizer_state
        else:
            set_weight, set_moment = zero.safe_set_full_fp32_param, zero.safe_set_full_optimizer_state
        if moment:
            set_moment(parameter, value, moment)
        else:
            set_weight(parameter, value)

    def _deepspeed_config(self, dtype: torch.dtype) -> dict[str, Any]:
        settings, on_gpu = self.settings, self.network.device.type == "cuda"
        # Buckets are allocated whole, and their default of 500 million values dwarfs adapters and heads.
        bucket = min(200_000_000, self._trained_values)
        sharding: dict[str, Any] = {"stage": settings.zero, "reduce_bucket_size": bucket}
        sharding["overlap_comm"] = on_gpu and settings.zero > 1 and ranks.count() > 1
        offloads = {"offload_optimizer": settings.offload_optimizer, "offload_param": settings.offload_parameters}
        sharding |= {key: {"device": "cpu", "pin_memory": on_gpu} for key, wanted in offloads.items() if wanted}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the number of rows varies from step to step
            "gradient_clipping": self.plan.recipe.clip,
            # Its own check would wait for the GPU once for each tensor; the gradients' norm tells the same.
            "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": False},
            "zero_optimization": sharding,
            "zero_force_ds_cpu_optimizer": False,
        }


def _not_finite(what: str, suspects: list[Any]) -> NotFinite:
    origins = ranks.gather([origin for batch in suspects for origin in batch.origins])
    return NotFinite(f"the {what} is not finite. Its samples: {'; '.join(dict.fromkeys(chain(*origins)))}")
