"""The engine of stages 1 to 4: the grounded network, its rows and its memory."""

from dataclasses import replace
from pathlib import Path

import torch

from deixis.data.corpus import Corpus
from deixis.data.feature_cache import EncoderFeed
from deixis.data.loader import Batch, StepLoader
from deixis.data.tasks import Sampling
from deixis.model.attention import check_backend
from deixis.model.devices import choose_dtype, repays_compiling
from deixis.model.nets.frozen import freeze_linears
from deixis.model.network import GroundedNetwork
from deixis.train import ranks
from deixis.train.memory import DEFAULT_ROW, blocks_to_recompute, choose_row_tokens, free_gpu_bytes
from deixis.train.objective import COUNTS, DIVISORS, Objective, count_work
from deixis.train.plan import StagePlan
from deixis.train.recipe import EngineSettings
from deixis.train.sharding import ShardedEngine
from deixis.train.speed import Speedometer


class Engine(ShardedEngine):
    counts = COUNTS
    network: GroundedNetwork
    plan: StagePlan
    loader: StepLoader

    def __init__(
        self, network: GroundedNetwork, plan: StagePlan, corpus: Corpus, settings: EngineSettings, cache: Path
    ) -> None:
        device = ranks.device()
        dtype = choose_dtype(settings.precision, device)
        check_backend(settings.attention, device, dtype)
        network.place(device, dtype, dtype)
        network.trained |= plan.rates.keys()
        super().__init__(network, plan, settings, cache)
        self.loader = self._loader(corpus, cache if settings.cache_gb else None)
        self.speedometer = Speedometer(network, ranks.count())
        for name in network.encoders.keys() - plan.rates.keys():
            freeze_linears(network.encoders[name])
        if network.aligner:
            freeze_linears(network.aligner)
        can_compile = repays_compiling(device) and settings.zero < 3
        network.decoder.compiles = can_compile if settings.compile == "auto" else settings.compile
        self._start(Objective(network, plan, self.cache, settings.attention), dtype)
        if device.type == "cuda" and not settings.row_tokens:
            longest = choose_row_tokens(network, self._free_bytes(), plan.uses_head)
            self.loader = replace(self.loader, row_tokens=min(ranks.gather(longest)))
        self.set_training(True)

    def set_training(self, training: bool) -> None:
        # The rest always runs as it does at inference: SAM 2's decoder, for one, would choose other masks.
        self._engine.module.eval()
        self._engine.module.training = training
        self.network.language.train(training)

    def _count(self, batch: Batch) -> list[int]:
        return count_work(batch)

    def _weigh(self, loss: str) -> tuple[str, float]:
        weights = self.plan.recipe.loss
        return DIVISORS[loss], getattr(weights, loss) * (1 if loss in ("language", "caption") else weights.grounding)

    def _recompute(self, blocks: int) -> None:
        # ZeRO-3 frees frozen weights under the other kind of checkpointing before it recomputes.
        self.network.decoder.recompute(blocks, reentrant=self.settings.zero == 3)

    def _blocks_to_recompute(self, batches: list[Batch]) -> int:
        network, wanted = self.network, self.settings.checkpoint_activations
        if wanted != "auto" or network.device.type != "cuda" or not torch.is_grad_enabled():
            return network.decoder.depth * (wanted is True)
        free, rows = self._free_bytes(), (batch.row for batch in batches)
        return max((blocks_to_recompute(network, len(row.ids), len(row.labels), free) for row in rows), default=0)

    def _free_bytes(self) -> float:
        """For activations: what the GPU has free between steps, less the gradients to come."""
        gradients = self._trained_values * self.network.dtype.itemsize
        return free_gpu_bytes(self.network.device) - gradients / (1 if self.settings.zero == 1 else ranks.count())

    def _loader(self, corpus: Corpus, cache: Path | None) -> StepLoader:
        network, plan = self.network, self.plan
        snaps = "prompt_path" in plan.rates
        used = {"tower": True, "second": plan.uses_head or plan.uses_regions, "sam": plan.uses_masks or snaps}
        feeds = {
            name: EncoderFeed.of(encoder, None if name in plan.rates else cache)
            for name, encoder in network.encoders.items()
            if used[name]
        }
        return StepLoader(
            records=corpus.train,
            schedule=plan.schedule,
            sampling=Sampling(
                quotas={task: plan.recipe.tasks[task] for task in plan.samples_by_task},
                masks=plan.recipe.masks_per_image if plan.uses_masks else 0,
                snaps=snaps,
                flips=plan.recipe.flip,
                tower_side=network.tower.prepare.side,
            ),
            codec=network.codec,
            sampler=network.config.sampler,
            feeds=feeds,
            row_tokens=self.settings.row_tokens or DEFAULT_ROW,
            rank=ranks.rank(),
            ranks=ranks.count(),
        )
