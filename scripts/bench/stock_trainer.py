"""The training baselines: transformers' Trainer with PEFT, as LLaVA-1.5's LoRA script sets it up, or tuned."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.modeling_layers import GradientCheckpointingLayer

from deixis.data.records import Exchange
from deixis.model.config import LoraSettings
from deixis.model.image import load_image
from deixis.scripts.bench.stock_model import StockModel

LORA = LoraSettings(rank=128, alpha=256)
LORA_RATE, PROJECTOR_RATE = 2e-4, 2e-5

Sample = tuple[str, Exchange]  # an image's path, and one question about it


@dataclass(frozen=True)
class Tuning:
    """The defaults are LLaVA's."""

    samples_per_pass: int = 16
    checkpointing: bool = True
    all_logits: bool = True  # or only those from the first answer on
    compiled: bool = False
    liger: bool = False


def train_stock(
    stock: StockModel, samples: list[Sample], batch: int, tuning: Tuning, folder: Path, on_step: Callable[[], None]
) -> list[float]:
    """One pass over `samples` in order. Gives each step's loss."""
    groups, model = _prepare(stock, tuning)
    each_pass = max(size for size in range(1, tuning.samples_per_pass + 1) if batch % size == 0)
    on_gpu = torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=each_pass,
        gradient_accumulation_steps=batch // each_pass,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        dataloader_num_workers=4 if on_gpu else 0,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
    )
    arguments._n_gpu = int(on_gpu)  # one device, as on the other side

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step()

    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=partial(_collate, stock, tuning),
        train_dataset=samples,
        callbacks=[Clock()],
        optimizers=(torch.optim.AdamW(groups, LORA_RATE, weight_decay=0, fused=True), None),
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _prepare(stock: StockModel, tuning: Tuning) -> tuple[list[dict[str, Any]], Any]:
    """The optimizer's groups, and the model with its adapters."""
    backbone, model = stock.backbone, stock.model
    if tuning.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=backbone.language, fused_linear_cross_entropy=False)
    decoder = set(backbone.language.modules())
    linear = [name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear) and one in decoder]
    lora = LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=linear)
    model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    projector = list(backbone.projector.requires_grad_().parameters())
    if tuning.checkpointing:
        # On the whole model, it would also send a needless backward pass through the frozen tower.
        backbone.language.gradient_checkpointing_enable({"use_reentrant": False})
    for module in model.modules():
        if tuning.compiled and isinstance(module, GradientCheckpointingLayer):
            module.compile()
    return [{"params": adapters}, {"params": projector, "lr": PROJECTOR_RATE}], model


def _collate(stock: StockModel, tuning: Tuning, samples: list[Sample]) -> dict[str, Any]:
    prompts = [stock.prompt(exchange["question"]) for _, exchange in samples]
    texts = [prompt + one["answer"] + stock.template.stop for prompt, (_, one) in zip(prompts, samples, strict=True)]
    images = [load_image(path) for path, _ in samples]
    batch: dict[str, Any] = stock.inputs(texts, images, padding_side="right", return_offsets_mapping=True)
    is_answer = batch.pop("offset_mapping")[..., 1] > torch.tensor([len(one.rstrip(" ")) for one in prompts])[:, None]
    labels = batch["input_ids"].masked_fill(~is_answer, -100)
    if not tuning.all_logits:
        labels = labels[:, int(is_answer.any(0).nonzero()[0]) - 1 :]
        batch["logits_to_keep"] = labels.shape[1]
    return batch | {"labels": labels, "use_cache": False}
