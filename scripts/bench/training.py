"""The real training step, with DeepSpeed and the data loader, beside transformers + PEFT on the same samples."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from deixis.data.corpus import Corpus
from deixis.model.config import ModelConfig, Part
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.network import GroundedNetwork
from deixis.scripts.bench import training_data
from deixis.scripts.bench.setup import Setup, free_memory, now, require_agreement
from deixis.scripts.bench.stock_model import StockModel
from deixis.scripts.bench.stock_trainer import LORA, LORA_RATE, PROJECTOR_RATE, Tuning, train_stock
from deixis.train import ranks
from deixis.train.plan import StagePlan
from deixis.train.recipe import EngineSettings, StageRecipe
from deixis.train.speed import peak_memory

_RATES: dict[Part, float] = {"lora": LORA_RATE, "projector": PROJECTOR_RATE}
_HEADS: tuple[Part, ...] = ("tokens", "head", "sampler", "sam_decoder")
_LOSS_TOLERANCE = 0.02


def bench_train(setup: Setup, tunings: Sequence[Tuning] = (Tuning(),)) -> dict[str, Any]:
    config, questions, images = setup.model(), setup.questions or 7, setup.images or (16 if setup.on_gpu else 4)
    corpus = training_data.short_questions(setup, config, images * _all_steps(setup), questions)
    return _Work(setup, config, corpus, images, questions).beside_stock(tunings)


def bench_train_tuned(setup: Setup) -> dict[str, Any]:
    """The baseline is the fastest of several settings. Its samples are equally long, so packing would add nothing."""
    plain = Tuning(samples_per_pass=8, checkpointing=False, all_logits=False)
    tunings = [plain]
    if setup.on_gpu or shutil.which("g++"):
        tunings.append(replace(plain, compiled=True, samples_per_pass=16 if setup.on_gpu else 8))
    if setup.on_gpu and find_spec("liger_kernel"):
        tunings.append(replace(plain, liger=True))  # last, since it patches transformers for good
    return bench_train(setup, tunings)


def bench_train_chat(setup: Setup) -> dict[str, Any]:
    config, images = setup.model(), setup.images or (64 if setup.on_gpu else 8)
    corpus = training_data.mixed_conversations(setup, config, images * _all_steps(setup))
    return _Work(setup, config, corpus, images, 1).beside_stock([Tuning()])


def bench_train_heads(setup: Setup) -> dict[str, Any]:
    """No stock trainer has heads, so the baseline is Deixis on the same samples with the language loss alone."""
    config = setup.model("sam", "second_encoder")
    questions, images = setup.questions or 7, setup.images or (16 if setup.on_gpu else 4)
    located = questions - questions // 2
    corpus = training_data.outlined_objects(setup, config, images * _all_steps(setup), located)
    work = _Work(setup, config, corpus, images, questions)
    plan = work.plan(_RATES | dict.fromkeys(_HEADS, LORA_RATE), {"locate": located, "region": questions // 2})
    with ranks.process_group():
        ours = work.time_deixis(plan)
        alone = work.time_deixis(replace(plan, rates=_RATES, uses_head=False, uses_regions=False, uses_masks=False))
    return work.result(ours, alone)


def _all_steps(setup: Setup) -> int:
    """With those that warm up: on a GPU, the second may still compile."""
    return setup.steps + 1 + setup.on_gpu


@dataclass(frozen=True)
class _Work:
    setup: Setup
    config: ModelConfig
    corpus: Corpus
    images: int
    questions: int

    @property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.setup.precision, choose_device())

    def plan(self, rates: dict[Part, float], tasks: Any) -> StagePlan:
        recipe = StageRecipe(train=rates, tasks=tasks, batch=self.images * self.questions, flip=False)
        return StagePlan.of(recipe, self.corpus, self.config, trained=set(), seed=0)

    def beside_stock(self, tunings: Sequence[Tuning]) -> dict[str, Any]:
        """Both sides train LoRA and the projector on the language loss, and read and encode images in every step."""
        plan = self.plan(_RATES, {"chat": self.questions})
        tried = [self.time_stock(plan, tuning) for tuning in tunings]
        with ranks.process_group():
            ours = self.time_deixis(plan)
        apart = max(abs(ours["first_loss"] / one["first_loss"] - 1) for one in tried)
        agreement = require_agreement("the relative difference of the first losses", apart, _LOSS_TOLERANCE)
        fastest = max(tried, key=lambda one: one["samples_per_second"])
        return self.result(ours, fastest) | {"agreement": agreement} | ({"tried": tried} if len(tried) > 1 else {})

    def result(self, ours: dict[str, Any], baseline: dict[str, Any]) -> dict[str, Any]:
        workload = {"backbone": self.setup.unresolved().backbone, "questions": self.questions, "images": self.images}
        workload |= {"steps": self.setup.steps, "side": self.setup.side, "precision": str(self.dtype)[6:]}
        ratio = ours["samples_per_second"] / baseline["samples_per_second"]
        return {"ratio": ratio, "deixis": ours, "baseline": baseline, "workload": workload}

    def time_deixis(self, plan: StagePlan) -> dict[str, Any]:
        from deixis.train.engine import Engine

        network = GroundedNetwork(self.config, self.dtype)
        network.add_lora(LORA)
        settings = EngineSettings(cache_gb=0, precision=self.setup.precision)
        engine = Engine(network, plan, self.corpus, settings, self.setup.folder)
        steps = [(values, now()) for values, _ in engine.train(0, plan.schedule.steps, lambda _: 1)]
        engine.close()
        del network
        logged = [values for values, _ in steps[-self.setup.steps :]]
        names = logged[0].keys() & {"tokens_per_second", "data_wait", "teraflops", "utilisation"}
        means = {name: float(np.mean([values[name] for values in logged])) for name in sorted(names)}
        return self._summary([end for _, end in steps], steps[0][0]["language"]) | means

    def time_stock(self, plan: StagePlan, tuning: Tuning) -> dict[str, Any]:
        schedule, ends = plan.schedule, []
        records = [self.corpus.train[one.record] for step in range(schedule.steps) for one in schedule.visits(step)]
        samples = [(record["image"], chat["turns"][0]) for record in records for chat in record["chats"]]
        stock, folder = StockModel(self.config, self.dtype, self.dtype), self.setup.folder / "stock"
        losses = train_stock(stock, samples, schedule.batch, tuning, folder, lambda: ends.append(now()))
        del stock
        return self._summary(ends, losses[0]) | {"settings": asdict(tuning)}

    def _summary(self, step_ends: list[float], first_loss: float) -> dict[str, Any]:
        seconds = np.diff(step_ends)[-self.setup.steps :]
        speed = float(self.images * self.questions / seconds.mean())
        summary = {"samples_per_second": speed, "step_seconds": seconds.round(3).tolist(), "first_loss": first_loss}
        free_memory()
        if self.setup.on_gpu:
            summary["peak_memory_gb"] = peak_memory(choose_device()) / 1e9
            torch.cuda.reset_peak_memory_stats()
        return summary
